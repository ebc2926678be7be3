"""The transformer block that all vision towers are made of."""

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from shardline_shard.common.errors import LoadError
from shardline_shard.layers.loader import LayerLoader
from shardline_shard.layers.mlp import MlpSpec
from shardline_shard.layers.projection import Projection, Scope
from shardline_shard.models.vision.matrices import is_exact, pack
from shardline_shard.models.vision.settings import UnsupportedTowerError
from shardline_shard.ops.interface import Activation, Heads, Norm, Ops, QkNorm

Bounds: TypeAlias = tuple[Tensor, Tensor]  # the lowest and highest value of each column


@dataclass(frozen=True)
class Linear:
    """A matmul. Some of Gemma 4's towers clamp what goes in, in place, and what comes out."""

    matrix: Any
    input_bounds: Bounds | None = None
    output_bounds: Bounds | None = None

    def forward(self, ops: Ops[Any], x: Tensor) -> Tensor:
        x = ops.clamp(x, *self.input_bounds) if self.input_bounds else x
        y = ops.linear(x, self.matrix)
        return ops.clamp(y, *self.output_bounds) if self.output_bounds else y


@dataclass(frozen=True)
class Block:
    heads: Heads
    scale: float
    exact: bool  # attention multiplies in floats
    attention_norm: Norm
    qkv: Linear
    qk_norm: QkNorm | None
    out: Linear
    mlp_norm: Norm
    up: Linear
    activation: Activation
    gated: bool
    down: Linear
    output_norms: list[Norm]  # none, or for the outputs of the attention and of the MLP

    def forward(
        self, ops: Ops[Any], residual: Tensor, delta: Tensor, segments: Tensor, rope: Tensor | None
    ) -> Tensor:
        """Takes the last block's output, which `residual` does not yet have, and gives its own."""
        x = self.qkv.forward(ops, ops.add_norm(residual, delta, self.attention_norm))
        if self.qk_norm:
            ops.qk_norm(x, self.heads, self.qk_norm, None)
        x = ops.full_attention(x, self.heads, self.scale, segments, rope, exact=self.exact)
        x = self.out.forward(ops, x)
        x = ops.norm(x, self.output_norms[0]) if self.output_norms else x
        x = self.up.forward(ops, ops.add_norm(residual, x, self.mlp_norm))
        x = self.down.forward(ops, ops.activate(x, self.activation, self.gated))
        return ops.norm(x, self.output_norms[1]) if self.output_norms else x


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    """A family's block. Modules are named from after the block's prefix."""

    hidden_size: int
    heads: Heads
    scale: float
    qkv: tuple[str, str, str]  # a module that is named three times holds them in that order
    out: str
    mlp: MlpSpec  # its `bias` goes for the attention too
    norms: tuple[str, str]  # before the attention, and before the MLP
    output_norms: tuple[str, ...] = ()
    qk_norms: tuple[str, ...] = ()  # with these, the values get a norm too, which has no weight
    head_order: Tensor | None = None  # reorders queries and keys into the kernels' RoPE pairs
    clamped: bool = False

    def load(self, loader: LayerLoader, prefix: str) -> Block:
        heads, scope = self.heads, Scope(prefix, self.hidden_size, loader.partition)
        widths = [count * heads.size for count in (heads.query, heads.kv, heads.kv)]
        qkv = scope.column_parallel(self.qkv, [(n, range(n)) for n in widths], self.mlp.bias)
        if self.head_order is not None:
            query, key = (part.reordered(self.head_order) for part in qkv.slices[:2])
            qkv = replace(qkv, slices=[query, key, qkv.slices[2]])
        out = scope.row_parallel(self.out, widths[0], range(widths[0]), self.mlp.bias)
        up, down = self.mlp.projections(scope)
        norms = [
            loader.norm(prefix + name, self.hidden_size) for name in self.norms + self.output_norms
        ]
        return Block(
            heads=heads,
            scale=self.scale,
            exact=is_exact(loader),
            attention_norm=norms[0],
            qkv=self._load_linear(loader, qkv),
            qk_norm=self._load_qk_norm(loader, prefix) if self.qk_norms else None,
            out=self._load_linear(loader, out),
            mlp_norm=norms[1],
            up=self._load_linear(loader, up),
            activation=self.mlp.activation,
            gated=len(self.mlp.up) == 2,
            down=self._load_linear(loader, down),
            output_norms=norms[2:],
        )

    def _load_qk_norm(self, loader: LayerLoader, prefix: str) -> QkNorm:
        heads = self.heads
        order = torch.arange(heads.size) if self.head_order is None else self.head_order
        query, key = (
            loader.checkpoint.floats(f"{prefix}{name}.weight", heads.size)[order].float()
            for name in self.qk_norms
        )
        weights = query.repeat(heads.query), key.repeat(heads.kv), torch.ones(heads.kv * heads.size)
        return QkNorm(loader.to_device(torch.cat(weights)), loader.norm_spec.eps, None)

    def _load_linear(self, loader: LayerLoader, projection: Projection) -> Linear:
        matrix, parts = pack(loader, projection), projection.slices
        if not self.clamped:
            return Linear(matrix)
        modules = [part.module.removesuffix(".linear") for part in parts]
        inputs, outputs = (
            torch.stack([_read_bounds(loader, f"{module}.{side}") for module in modules], 1)
            for side in ("input", "output")
        )
        if (inputs != inputs[:, :1]).any():
            raise UnsupportedTowerError(f"{' and '.join(modules)} clamp one input differently")
        inputs = loader.to_device(inputs[:, :1].expand(2, len(parts[0].columns)))
        widths = torch.tensor([len(part.rows) for part in parts])
        outputs = loader.to_device(outputs.repeat_interleave(widths, 1))
        return Linear(matrix, (inputs[0], inputs[1]), (outputs[0], outputs[1]))


def _read_bounds(loader: LayerLoader, name: str) -> Tensor:
    names, files = (f"{name}_min", f"{name}_max"), loader.checkpoint.files
    low, high = (float(loader.checkpoint.floats(name)) for name in names)
    files.names_read.difference_update(names)  # a bound may be infinite, which `scan` would refuse
    if not low <= high:
        raise LoadError(f"{files.path}: {names[0]} must not be above {names[1]}")
    return torch.tensor([low, high])
