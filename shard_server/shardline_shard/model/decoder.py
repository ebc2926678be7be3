"""The forward pass of every family. It knows nothing of devices, file formats or shard counts."""

from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from shardline_shard.model.spec import Spec
from shardline_shard.ops.interface import Batch, Heads, Matrix, Norm, Ops
from shardline_shard.parallel.group import Group


@dataclass(frozen=True)
class Layer(Generic[Matrix]):
    attention_norm: Norm
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Norm
    mlp_in: Matrix
    mlp_out: Matrix


@dataclass(frozen=True)
class Decoder(Generic[Matrix]):
    ops: Ops[Matrix]
    spec: Spec
    heads: Heads  # this shard's
    vocab_parts: list[range]  # every shard's
    embedding: Matrix
    positions: Matrix | None
    layers: list[Layer[Matrix]]
    final_norm: Norm
    head: Matrix

    def hidden(
        self, tokens: Tensor, batch: Batch, cache: list[Tensor], rope: Tensor | None, group: Group
    ) -> Tensor:
        """Tokens [rows] to hidden states [rows, hidden size]; fills the cache on the way."""
        ops, spec = self.ops, self.spec
        residual = ops.embed(self.embedding, tokens, self.vocab_parts[group.rank].start)
        residual = ops.all_reduce(residual, group)
        delta = None if self.positions is None else ops.embed(self.positions, batch.positions)
        for layer, pages, scale in zip(self.layers, cache, spec.attention_scales, strict=True):
            x = ops.add_norm(residual, delta, layer.attention_norm)
            x = ops.linear(x, layer.qkv)
            x = ops.attention(x, self.heads, scale, pages, batch, rope)
            delta = ops.all_reduce(ops.linear(x, layer.attention_out), group)

            x = ops.add_norm(residual, delta, layer.mlp_norm)
            x = ops.activate(ops.linear(x, layer.mlp_in), spec.activation, spec.gated)
            delta = ops.all_reduce(ops.linear(x, layer.mlp_out), group)
        return ops.add_norm(residual, delta, self.final_norm)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden size] to [rows, this shard's part of the vocabulary]"""
        return self.ops.linear(hidden, self.head)
