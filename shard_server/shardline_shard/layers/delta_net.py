"""Qwen's gated delta net, split among the shards by key heads.

Its recurrent state is the latest inputs of a short convolution, and a matrix for each head.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardline_shard.layers.base import LayerSpec
from shardline_shard.layers.cache_spec import StateCacheSpec
from shardline_shard.layers.context import ForwardContext, Linear
from shardline_shard.layers.loader import LayerLoader
from shardline_shard.layers.partition import scaled
from shardline_shard.layers.projection import Projection, Scope
from shardline_shard.ops.interface import ConvParams, Heads, QkNorm, ScanParams


@dataclass(frozen=True)
class DeltaNet:
    qkvz: Linear  # z is the output's gate
    gates: Linear  # [b | a]
    conv: ConvParams
    scan: ScanParams
    norm: QkNorm
    out: Linear
    cache_spec: StateCacheSpec

    def forward(self, x: Tensor, context: ForwardContext, cache: list[Tensor]) -> Tensor:
        ops, batch = context.ops, context.batch
        qkvz, gates = self.qkvz.forward(x, context), self.gates.forward(x, context)
        x = ops.short_conv(qkvz, self.conv, cache[0], batch)
        x = ops.scan(x, gates, self.scan, cache[1], batch)
        ops.qk_norm(x, Heads(self.scan.heads, 0, self.scan.value_size, 1), self.norm, None)
        return self.out.forward(ops.gate(x, qkvz[:, -x.shape[1] :], "silu"), context)


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(LayerSpec[DeltaNet]):
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    kernel_size: int

    # A module that is named more than once holds those parts, one after the other.
    qkvz: tuple[str, ...] = (*("linear_attn.in_proj_qkv",) * 3, "linear_attn.in_proj_z")
    gates: tuple[str, ...] = ("linear_attn.in_proj_b", "linear_attn.in_proj_a")
    # Instead, such a module holds all parts of one key head, and then those of the next.
    qkvz_by_head: bool = False
    gates_by_head: bool = False
    out_created_first: bool = True

    def projections(self, scope: Scope) -> list[Projection]:
        *inputs, out = self._projections(scope)
        return [out, *inputs] if self.out_created_first else [*inputs, out]

    def load(self, loader: LayerLoader, scope: Scope) -> DeltaNet:
        qkvz, gates, out = self._projections(scope)
        prefix, (key_heads, heads) = f"{scope.prefix}linear_attn.", self._heads_on(scope)
        keys, values = scaled(key_heads, self.key_size), scaled(heads, self.value_size)
        key_width = self.key_heads * self.key_size
        channels = torch.cat(
            [
                torch.arange(part.start, part.stop) + index * key_width
                for index, part in enumerate([keys, keys, values])
            ]
        )
        size = 2 * key_width + self.heads * self.value_size
        conv = loader.convolution(f"{prefix}conv1d", size, channels, self.kernel_size, bias=False)
        scan = ScanParams(
            len(key_heads),
            self.key_size,
            self.value_size,
            decay_rates=-loader.vector(f"{prefix}A_log", self.heads, heads).exp(),
            step_bias=loader.vector(f"{prefix}dt_bias", self.heads, heads),
        )
        # Unlike the model's other norms, this one has no 1 added to its weight.
        weight = loader.vector(f"{prefix}norm.weight", self.value_size).repeat(len(heads))
        shapes = (self.kernel_size - 1, len(channels)), loader.ops.scan_state_shape(scan)
        return DeltaNet(
            loader.linear(qkvz),
            loader.linear(gates),
            replace(conv, gated=False),
            scan,
            QkNorm(weight, loader.norm_spec.eps, None),
            loader.linear(out),
            StateCacheSpec(shapes),
        )

    def _heads_on(self, scope: Scope) -> tuple[range, range]:
        key_heads = scope.partition.heads_of(self.key_heads, "linear attention key heads")
        return key_heads, scaled(key_heads, self.heads // self.key_heads)

    def _projections(self, scope: Scope) -> tuple[Projection, Projection, Projection]:
        key_heads, heads = self._heads_on(scope)
        keys = self.key_heads * self.key_size, scaled(key_heads, self.key_size)
        values = self.heads * self.value_size, scaled(heads, self.value_size)
        qkvz = scope.column_parallel(
            self.qkvz, [keys, keys, values, values], False, runs=self.key_heads * self.qkvz_by_head
        )
        gates = scope.column_parallel(
            self.gates, [(self.heads, heads)] * 2, False, runs=self.key_heads * self.gates_by_head
        )
        # An error in the decay would add up over all later tokens.
        gates = replace(gates, keeps_floats=True)
        return qkvz, gates, scope.row_parallel("linear_attn.out_proj", *values, False)
