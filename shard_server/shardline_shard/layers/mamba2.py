"""Mamba2, split among the shards by heads.

Its recurrent state is the latest inputs of a short convolution, and a matrix for each head. The
heads of a group share their B, their C and their norm. So shards take whole groups, unless there is
only one: then they all compute its B and C, and its norm needs an all-reduce.
"""

import math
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
class Mamba2:
    in_proj: Linear  # [C | B | x | gate | dt]
    conv: ConvParams
    scan: ScanParams
    norm: QkNorm
    out: Linear
    cache_spec: StateCacheSpec

    def forward(self, x: Tensor, context: ForwardContext, cache: list[Tensor]) -> Tensor:
        ops, batch, heads = context.ops, context.batch, self.scan.heads
        projected = self.in_proj.forward(x, context)
        x = ops.short_conv(projected, self.conv, cache[0], batch)
        gate, steps = projected[:, x.shape[1] : -heads], projected[:, -heads:]
        x = ops.gate(ops.scan(x, steps, self.scan, cache[1], batch), gate, "silu")
        groups, means = Heads(self.scan.key_heads, 0, x.shape[1] // self.scan.key_heads, 1), None
        if self.norm.widths:
            means = context.all_reduce(ops.mean_squares(x, groups, self.norm.widths), exact=True)
        ops.qk_norm(x, groups, self.norm, means)
        return self.out.forward(x, context)


@dataclass(frozen=True, kw_only=True)
class Mamba2Spec(LayerSpec[Mamba2]):
    heads: int
    head_size: int
    groups: int
    state_size: int
    kernel_size: int
    step_limits: tuple[float, float] = (0, math.inf)

    module: str
    bias: bool  # of both projections
    conv_bias: bool

    def projections(self, scope: Scope) -> list[Projection]:
        groups, heads = self._heads_on(scope)
        values = self.heads * self.head_size, scaled(heads, self.head_size)
        keys = self.groups * self.state_size, scaled(groups, self.state_size)
        parts = [values, values, keys, keys, (self.heads, heads)]
        in_proj = scope.column_parallel((f"{self.module}.in_proj",) * 5, parts, self.bias)
        gate, x, b, c, dt = in_proj.slices
        return [
            replace(in_proj, slices=[c, b, x, gate, dt]),
            scope.row_parallel(f"{self.module}.out_proj", *values, self.bias),
        ]

    def load(self, loader: LayerLoader, scope: Scope) -> Mamba2:
        (in_proj, out), (groups, heads) = self.projections(scope), self._heads_on(scope)
        prefix, width = f"{scope.prefix}{self.module}.", self.heads * self.head_size
        channels = torch.cat([part.rows for part in in_proj.slices[:3]]) - width
        size = width + 2 * self.groups * self.state_size
        conv = loader.convolution(
            f"{prefix}conv1d", size, channels, self.kernel_size, self.conv_bias
        )
        scan = ScanParams(
            len(groups),
            self.state_size,
            self.head_size,
            decay_rates=-loader.vector(f"{prefix}A_log", self.heads, heads).exp(),
            step_bias=loader.vector(f"{prefix}dt_bias", self.heads, heads),
            skip=loader.vector(f"{prefix}D", self.heads, heads),
            step_limits=self.step_limits,
        )
        weight = loader.vector(f"{prefix}norm.weight", width, scaled(heads, self.head_size))
        spans_shards = self.groups == 1 and scope.partition.num_shards > 1
        shapes = (self.kernel_size - 1, len(channels)), loader.ops.scan_state_shape(scan)
        return Mamba2(
            loader.linear(in_proj),
            replace(conv, gated=False),
            scan,
            QkNorm(weight, loader.norm_spec.eps, (width, 1) if spans_shards else None),
            loader.linear(out),
            StateCacheSpec(shapes),
        )

    def _heads_on(self, scope: Scope) -> tuple[range, range]:
        """A shard's groups, and its heads."""
        if self.groups == 1:
            return range(1), scope.partition.heads_of(self.heads, "Mamba heads")
        groups = scope.partition.heads_of(self.groups, "groups of Mamba heads")
        return groups, scaled(groups, self.heads // self.groups)
