"""The forward pass of every family. It knows nothing of devices, file formats or shard counts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from shardline_shard.model.cache import LayerCache
from shardline_shard.model.spec import Spec
from shardline_shard.ops.interface import Attention, Batch, HeadNorm, Heads, Matrix, Norm, Ops
from shardline_shard.parallel.group import Group


@dataclass(frozen=True)
class Mlp(Generic[Matrix]):
    up: Matrix
    down: Matrix
    gated: bool
    gain: Tensor | None  # of the activation's output


@dataclass(frozen=True)
class Layer(Generic[Matrix]):
    attention_norm: Norm
    qkv: Matrix
    qk_norm: HeadNorm | None
    attention: Attention
    attention_out: Matrix
    mlp_norm: Norm | None  # without one, the MLP reads the attention's input
    mlp: Mlp[Matrix] | Callable[[Tensor], Tensor]  # or a mixture of experts
    post_norms: tuple[Norm, Norm] | None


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

    def hidden(self, tokens: Tensor, batch: Batch, cache: list[LayerCache], group: Group) -> Tensor:
        """Tokens [rows] to hidden states [rows, hidden size]; fills the cache on the way."""
        ops, first = self.ops, self.vocab_parts[group.rank].start
        residual = ops.embed(self.embedding, tokens, first, self.spec.embedding_scale)
        residual = ops.all_reduce(residual, group)
        delta = None if self.positions is None else ops.embed(self.positions, batch.positions)
        for layer, own in zip(self.layers, cache, strict=True):
            x = ops.add_norm(residual, delta, layer.attention_norm)
            delta = self._attention(x, layer, batch, own, group)
            if layer.mlp_norm is None:
                delta = ops.all_reduce(ops.add(delta, self._mlp(x, layer)), group)
                continue
            delta = ops.all_reduce(delta, group)
            delta = ops.norm(delta, layer.post_norms[0]) if layer.post_norms else delta

            x = ops.add_norm(residual, delta, layer.mlp_norm)
            delta = ops.all_reduce(self._mlp(x, layer), group)
            delta = ops.norm(delta, layer.post_norms[1]) if layer.post_norms else delta
        return ops.add_norm(residual, delta, self.final_norm)

    def _attention(
        self, x: Tensor, layer: Layer[Matrix], batch: Batch, cache: LayerCache, group: Group
    ) -> Tensor:
        ops, heads, norm = self.ops, self.heads, layer.qk_norm
        x = ops.linear(x, layer.qkv)
        if norm:
            means = None
            if norm.widths:
                means = ops.all_reduce(ops.mean_squares(x, heads, norm.widths), group, exact=True)
            ops.head_norm(x, heads, norm, means)
        x = ops.attention(x, layer.attention, cache.pages, batch.of_group(cache.group), cache.rope)
        return ops.linear(x, layer.attention_out)

    def _mlp(self, x: Tensor, layer: Layer[Matrix]) -> Tensor:
        ops, mlp = self.ops, layer.mlp
        if not isinstance(mlp, Mlp):
            return mlp(x)
        x = ops.activate(ops.linear(x, mlp.up), self.spec.activation, mlp.gated, mlp.gain)
        return ops.linear(x, mlp.down)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden size] to [rows, this shard's part of the vocabulary]"""
        logits = self.ops.linear(hidden, self.head)
        return self.ops.soft_cap(logits, self.spec.logit_cap) if self.spec.logit_cap else logits
