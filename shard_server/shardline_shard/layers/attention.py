"""Causal self-attention over a paged KV cache, split among the shards by query heads."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardline_shard.layers.base import LayerSpec
from shardline_shard.layers.cache_spec import AttentionCache, KvCacheSpec, SharedKvSpec
from shardline_shard.layers.context import ForwardContext, Linear
from shardline_shard.layers.loader import LayerLoader
from shardline_shard.layers.partition import Partition, scaled
from shardline_shard.layers.projection import Projection, Scope
from shardline_shard.layers.rope import Rope
from shardline_shard.ops.interface import AttentionParams, Heads, QkNorm


@dataclass(frozen=True)
class Attention:
    qkv: Linear
    qk_norm: QkNorm | None
    params: AttentionParams
    rope: Rope | None
    out: Linear
    cache_spec: KvCacheSpec | SharedKvSpec
    gated: bool  # `qkv` ends with a gate for the output

    def forward(self, x: Tensor, context: ForwardContext, cache: AttentionCache) -> Tensor:
        ops, heads, batch = context.ops, self.params.heads, context.batch.of_group(cache.group)
        x = projected = self.qkv.forward(x, context)
        x = x[:, : heads.qkv_width] if self.gated else x
        if norm := self.qk_norm:
            means = None
            if norm.widths:
                means = context.all_reduce(ops.mean_squares(x, heads, norm.widths), exact=True)
            ops.qk_norm(x, heads, norm, means)
        x = ops.store_kv(x, self.params, cache.kv, batch, cache.rope_table)
        x = ops.attend(x, self.params, cache.kv, batch)
        if self.gated:
            x = ops.gate(x, projected[:, heads.qkv_width :], "sigmoid")
        return self.out.forward(x, context)


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(LayerSpec[Attention]):
    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the scores
    rope: Rope | None = None
    window: int = 0  # how many tokens a query sees, its own included; 0 is all
    score_cap: float = 0  # Gemma 2's soft cap; 0 is none
    alibi: bool = False
    sees_ahead: bool = False  # the tokens of an image's tile see each other
    boost: tuple[float, int] = (0, 1)  # AttentionParams' boost and its period
    gated: bool = False  # each query is followed by a gate, whose sigmoid multiplies the output
    value_norm: bool = False  # an RMSNorm of each value, with no weight
    values_from_keys: bool = False  # a value is the key before its norm and RoPE
    kv_source: int | None = None  # the block whose cache it reads, if it has no keys or values

    # A module that is named more than once holds those parts, one after the other.
    qkv: tuple[str, str, str] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qkv_by_head: bool = False  # instead, it holds one head's query, key and value, then the next's
    out: str = "self_attn.o_proj"
    out_created_first: bool = False  # transformers creates `out` before `qkv`
    transposed: bool = False  # float weights are stored as [inputs, outputs]
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norms: tuple[str, str] | None = None
    qk_norm_spans_heads: bool = False  # one RMSNorm over all heads, not one for each
    sinks: str | None = None

    def projections(self, scope: Scope) -> list[Projection]:
        qkv, out = self._qkv(scope), self._out(scope)
        return [out, qkv] if self.out_created_first else [qkv, out]

    def load(self, loader: LayerLoader, scope: Scope) -> Attention:
        params = self._load_params(loader, scope)
        cache: KvCacheSpec | SharedKvSpec
        cache = KvCacheSpec(params.heads, self.window, self.rope, self.kv_heads * self.head_size)
        if self.kv_source is not None:
            cache = SharedKvSpec(self.kv_source)
            for module in (*self.qkv[1:], *(self.qk_norms or ())[1:]):
                loader.checkpoint.ignore(scope.prefix + module)  # some files hold them anyway
        return Attention(
            qkv=loader.linear(self._qkv(scope)),
            qk_norm=self._load_qk_norm(loader, scope),
            params=params,
            rope=self.rope,
            out=loader.linear(self._out(scope)),
            cache_spec=cache,
            gated=self.gated,
        )

    def _heads_on(self, partition: Partition) -> tuple[range, range]:
        """A shard's query heads, and the KV heads that they read. Shards may share a KV head."""
        query, per_kv = partition.heads_of(self.heads, "query heads"), self.heads // self.kv_heads
        return query, range(query.start // per_kv, -(-query.stop // per_kv))

    def _parts(self, scope: Scope) -> list[tuple[int, range]]:
        """For the queries and for the keys: their full width, and this shard's part of it."""
        size, counts = self.head_size, (self.heads, self.kv_heads)
        return [
            (count * size, scaled(heads, size))
            for count, heads in zip(counts, self._heads_on(scope.partition), strict=True)
        ]

    def _qkv(self, scope: Scope) -> Projection:
        queries, keys = self._parts(scope)
        modules, parts = self.qkv + self.qkv[:1] * self.gated, [queries, keys, keys, queries]
        interleave = self.head_size if self.qkv_by_head or self.gated else 0
        matmul = scope.column_parallel(
            modules, parts[: len(modules)], self.qkv_bias, self.transposed, interleave
        )
        slices = matmul.slices
        if self.values_from_keys:
            slices[2] = slices[1]
        if self.rope and (order := self.rope.order) is not None:
            slices[:2] = [part.reordered(order) for part in slices[:2]]
        return matmul if self.kv_source is None else replace(matmul, slices=slices[:1])

    def _out(self, scope: Scope) -> Projection:
        queries, _ = self._parts(scope)
        return scope.row_parallel(self.out, *queries, self.out_bias, self.transposed)

    def _load_qk_norm(self, loader: LayerLoader, scope: Scope) -> QkNorm | None:
        if not self.qk_norms:
            return None
        parts, spans_heads, weights = self._parts(scope), self.qk_norm_spans_heads, []
        norm, has_keys = loader.norm_spec, self.kv_source is None
        for module, (width, part) in zip(self.qk_norms[: 1 + has_keys], parts, strict=False):
            size = width if spans_heads else self.head_size
            weight = loader.vector(f"{scope.prefix}{module}.weight", size) + norm.weight_offset
            if self.rope and (order := self.rope.order) is not None:
                weight = weight[order.to(weight.device)]
            weights.append(weight.repeat(width // size)[part.start : part.stop])
        if self.value_norm and has_keys:
            weights.append(torch.ones_like(weights[1]))
        widths = (parts[0][0], parts[1][0]) if spans_heads else None
        return QkNorm(torch.cat(weights), norm.eps, widths)

    def _load_params(self, loader: LayerLoader, scope: Scope) -> AttentionParams:
        query, kv = self._heads_on(scope.partition)
        per_kv = self.heads // self.kv_heads
        sinks = slopes = None
        if self.sinks:
            sinks = loader.vector(scope.prefix + self.sinks, self.heads, query)
        if self.alibi:
            slopes = loader.to_device(_alibi_slopes(self.heads)[query.start : query.stop])
        block = scope.prefix if self.kv_source is None else scope.prefix_of(self.kv_source)
        parent = block + self.out.rpartition(".")[0]
        if (kv_scales := loader.checkpoint.kv_scales(parent, self.kv_heads)) is not None:
            kv_scales = loader.to_device(kv_scales[:, kv.start : kv.stop])
        heads = Heads(len(query), len(kv), self.head_size, per_kv, skipped=query.start % per_kv)
        return AttentionParams(
            heads, self.scale, self.window, self.score_cap, sinks, slopes, kv_scales,
            self.kv_source is None, *self.boost, self.sees_ahead,
        )  # fmt: skip


def _alibi_slopes(heads: int) -> Tensor:
    """The slopes for the largest power of two of heads, then every other one for twice as many."""
    power = 2 ** (heads.bit_length() - 1)
    steps = [2 * (h + 1) if h < power else 2 * (h - power) + 1 for h in range(heads)]
    return torch.exp2(-4 * torch.tensor(steps) / power)
