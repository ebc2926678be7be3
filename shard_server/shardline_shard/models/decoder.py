"""The forward pass of every family. It knows nothing of devices, file formats or shard counts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.cache import LayerCache
from shardline_shard.models.sites import LayerSites, Sites
from shardline_shard.models.spec import Spec
from shardline_shard.ops.adapters import LoraTarget
from shardline_shard.ops.interface import AttentionParams, Batch, Heads, Matrix, Norm, Ops, QkNorm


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
    qk_norm: QkNorm | None
    attention: AttentionParams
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
    sites: Sites
    embedding: Matrix
    positions: Matrix | None
    layers: list[Layer[Matrix]]
    final_norm: Norm
    head: Matrix

    def hidden(
        self, tokens: Tensor, batch: Batch, cache: list[LayerCache], group: TensorParallelGroup
    ) -> Tensor:
        """Tokens [rows] to hidden states [rows, hidden size]; fills the cache on the way."""
        ops, first = self.ops, self.vocab_parts[group.rank].start
        residual = ops.embed(self.embedding, tokens, first, self.spec.embedding_scale)
        residual = ops.all_reduce(self._adapt(residual, tokens, self.sites.embedding, batch), group)
        delta = None if self.positions is None else ops.embed(self.positions, batch.positions)
        for layer, sites, own in zip(self.layers, self.sites.layers, cache, strict=True):
            x = ops.add_norm(residual, delta, layer.attention_norm)
            delta = self._attention(x, layer, sites, batch, own, group)
            if layer.mlp_norm is None:
                delta = ops.all_reduce(ops.add(delta, self._mlp(x, layer, sites, batch)), group)
            else:
                delta = ops.all_reduce(delta, group)
                delta = ops.norm(delta, layer.post_norms[0]) if layer.post_norms else delta
                x = ops.add_norm(residual, delta, layer.mlp_norm)
                delta = ops.all_reduce(self._mlp(x, layer, sites, batch), group)
                delta = ops.norm(delta, layer.post_norms[1]) if layer.post_norms else delta
            delta = self._adapt(delta, None, sites.end, batch)
        return ops.add_norm(residual, delta, self.final_norm)

    def logits(self, hidden: Tensor, batch: Batch) -> Tensor:
        """[rows, hidden size] to [rows, this shard's part of the vocabulary]"""
        logits = self._linear(hidden, self.head, self.sites.head, batch)
        return self.ops.soft_cap(logits, self.spec.logit_cap) if self.spec.logit_cap else logits

    def _attention(
        self,
        x: Tensor,
        layer: Layer[Matrix],
        sites: LayerSites,
        batch: Batch,
        cache: LayerCache,
        group: TensorParallelGroup,
    ) -> Tensor:
        ops, heads, norm = self.ops, self.heads, layer.qk_norm
        x = self._linear(x, layer.qkv, sites.qkv, batch)
        if norm:
            means = None
            if norm.widths:
                means = ops.all_reduce(ops.mean_squares(x, heads, norm.widths), group, exact=True)
            ops.qk_norm(x, heads, norm, means)
        x = ops.attention(x, layer.attention, cache.pages, batch.of_group(cache.group), cache.rope)
        return self._linear(x, layer.attention_out, sites.attention_out, batch)

    def _mlp(self, x: Tensor, layer: Layer[Matrix], sites: LayerSites, batch: Batch) -> Tensor:
        if not isinstance(mlp := layer.mlp, Mlp):
            return mlp(x)
        x = self._linear(x, mlp.up, sites.mlp_in, batch)
        x = self.ops.activate(x, self.spec.activation, mlp.gated, mlp.gain)
        return self._linear(x, mlp.down, sites.mlp_out, batch)

    def _linear(self, x: Tensor, weight: Matrix, site: LoraTarget, batch: Batch) -> Tensor:
        return self._adapt(self.ops.linear(x, weight), x, site, batch)

    def _adapt(self, y: Tensor, x: Tensor | None, site: LoraTarget, batch: Batch) -> Tensor:
        if batch.adapters:
            self.ops.adapt(y, x, site, batch, batch.adapters)
        return y
