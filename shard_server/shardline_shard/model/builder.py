"""Fills a decoder with one shard's share of a checkpoint."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, Literal

import torch
from torch import Tensor

from shardline_shard.model.decoder import Decoder, Layer
from shardline_shard.model.share import Share
from shardline_shard.model.spec import Spec
from shardline_shard.ops.interface import Matrix, Norm, Ops
from shardline_shard.ops.quantize import quantize
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.types import Weight


@dataclass(frozen=True)
class _Rows:
    """Some of a module's outputs."""

    module: str
    outputs: int
    wanted: range


@dataclass(frozen=True)
class Builder(Generic[Matrix]):
    ops: Ops[Matrix]
    spec: Spec
    checkpoint: Checkpoint
    bits: Literal[4, 8] | None  # to quantize float weights to
    share: Share

    def decoder(self, progress: Callable[[range], Iterable[int]] = iter) -> Decoder[Matrix]:
        spec, names = self.spec, self.spec.names
        # A tied checkpoint may keep the one matrix under either name.
        only_head = spec.tied and not self.checkpoint.has(names.embedding)
        embedding = self._vocab_table(names.head if only_head else names.embedding)
        quantized_head = f"{names.head}.qweight" in self.checkpoint.files
        tied = spec.tied and not quantized_head
        return Decoder(
            ops=self.ops,
            spec=spec,
            heads=self.share.heads,
            vocab_parts=self.share.vocab_parts,
            embedding=embedding,
            head=embedding if tied else self._vocab_table(names.head),
            positions=self._table(
                names.positions, spec.context_length, range(spec.context_length), None
            )
            if names.positions
            else None,
            layers=[self._layer(f"{names.layers}.{i}.") for i in progress(range(spec.layers))],
            final_norm=self._norm(names.final_norm),
        )

    def _layer(self, at: str) -> Layer[Matrix]:
        spec, names = self.spec, self.spec.names
        queries = (spec.heads * spec.head_size, self.share.queries)
        keys = (spec.kv_heads * spec.head_size, self.share.keys)
        attention_norm = self._norm(at + names.attention_norm)
        mlp_norm = self._norm(at + names.mlp_norm)
        qkv = _stacked(at, names.qkv, [queries, keys, keys])
        mlp = [(spec.mlp_size, self.share.mlp)] * (2 if spec.gated else 1)
        return Layer(
            attention_norm,
            self._from_hidden(qkv, attention_norm, spec.attention_bias),
            self._to_hidden(at + names.attention_out, *queries, spec.attention_bias),
            mlp_norm,
            self._from_hidden(_stacked(at, names.mlp_in, mlp), mlp_norm, spec.mlp_bias),
            self._to_hidden(at + names.mlp_out, *mlp[0], spec.mlp_bias),
        )

    def _norm(self, module: str) -> Norm:
        def vector(name: str) -> Tensor:
            return self.checkpoint.vector(f"{module}.{name}", spec.hidden_size).to(self.ops.device)

        spec = self.spec
        bias = vector("bias") if spec.norm_bias else None
        return Norm(vector("weight"), bias, spec.norm_eps, spec.centered_norm)

    def _vocab_table(self, module: str) -> Matrix:
        rows = self.share.vocab_parts[self.share.rank]
        return self._table(module, self.spec.vocab_size, rows, 8 if self.bits else None)

    def _table(self, module: str, size: int, rows: range, bits: Literal[8] | None) -> Matrix:
        width = self.spec.hidden_size
        weight = self.checkpoint.matrix(module, (size, width), rows, range(width), False)
        return self.ops.matrix([self._convert(weight, bits)])

    def _from_hidden(self, parts: list[_Rows], norm: Norm, biased: bool) -> Matrix:
        width = self.spec.hidden_size
        # Inputs that the norm amplifies are larger, so errors in their weights cost more.
        gain = norm.weight.square()
        importance = gain / gain.mean().clamp(min=1e-30) + 0.01
        weights = [self._weight(part, width, range(width), importance) for part in parts]
        return self.ops.matrix(weights, self._bias(parts) if biased else None)

    def _to_hidden(self, module: str, inputs: int, columns: range, biased: bool) -> Matrix:
        part = _Rows(module, self.spec.hidden_size, range(self.spec.hidden_size))
        weight = self._weight(part, inputs, columns)
        # The shards' results are summed, so only one adds the bias.
        bias = self._bias([part]) if biased and self.share.rank == 0 else None
        return self.ops.matrix([weight], bias)

    def _weight(
        self, part: _Rows, inputs: int, columns: range, importance: Tensor | None = None
    ) -> Weight:
        weight = self.checkpoint.matrix(
            part.module, (part.outputs, inputs), part.wanted, columns, self.spec.names.transposed
        )
        return self._convert(weight, self.bits, importance)

    def _convert(
        self, weight: Weight, bits: Literal[4, 8] | None, importance: Tensor | None = None
    ) -> Weight:
        if not isinstance(weight, Tensor):
            return weight
        if bits:
            return quantize(self.ops, weight, bits, importance)
        return weight.to(self.checkpoint.dtype)

    def _bias(self, parts: list[_Rows]) -> Tensor:
        vector = self.checkpoint.vector
        return torch.cat([vector(f"{p.module}.bias", p.outputs, p.wanted) for p in parts])


def _stacked(at: str, modules: tuple[str, ...], parts: list[tuple[int, range]]) -> list[_Rows]:
    """Finds parts, given as (size, wanted), in a module each or in one that stacks them all."""
    if len(modules) == len(parts):
        return [_Rows(at + name, *part) for name, part in zip(modules, parts, strict=True)]
    found, offset, total = [], 0, sum(size for size, _ in parts)
    for size, wanted in parts:
        found.append(
            _Rows(at + modules[0], total, range(offset + wanted.start, offset + wanted.stop))
        )
        offset += size
    return found
