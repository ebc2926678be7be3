"""DeepSeek's multi-head latent attention (MLA), split among the shards by heads.

The cache holds one short vector for each token, [RoPE key | latent], and every shard has all of it.
`kv_b_proj` would expand the latent into each head's key and value. Instead, its key part is applied
to the queries, and its value part to the result, so that all heads attend to the latent itself.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shardline_shard.layers.base import LayerSpec
from shardline_shard.layers.cache_spec import AttentionCache, KvCacheSpec
from shardline_shard.layers.context import ForwardContext, Linear
from shardline_shard.layers.loader import LayerLoader
from shardline_shard.layers.partition import scaled
from shardline_shard.layers.projection import Projection, Scope, WeightSlice
from shardline_shard.layers.rope import Rope
from shardline_shard.ops.interface import AttentionParams, Heads, Norm, QkNorm

_NORM_EPS = 1e-6  # of the two norms inside the layer, whatever the model's other norms have


@dataclass(frozen=True)
class LatentAttention:
    query_down: tuple[Linear, Norm] | None  # if the queries have a low rank too
    queries: Linear  # each head is [RoPE part | the rest]
    latent: Linear
    latent_norm: QkNorm
    key_matrices: Any
    params: AttentionParams
    rope: Rope
    value_matrices: Any
    out: Linear

    @property
    def cache_spec(self) -> KvCacheSpec:
        return KvCacheSpec(self.params.heads, 0, self.rope, self.params.heads.size)

    def forward(self, x: Tensor, context: ForwardContext, cache: AttentionCache) -> Tensor:
        ops, heads, batch = context.ops, self.params.heads, context.batch.of_group(cache.group)
        key, rope_size = self.latent.forward(x, context), heads.size - heads.latent
        ops.qk_norm(key[:, rope_size:], Heads(1, 0, heads.latent, 1), self.latent_norm, None)
        if self.query_down:
            down, norm = self.query_down
            x = ops.add_norm(down.forward(x, context), None, norm)
        x = ops.head_linear(self.queries.forward(x, context), self.key_matrices, rope_size, key)
        x = ops.store_kv(x, self.params, cache.kv, batch, cache.rope_table)
        x = ops.head_linear(ops.attend(x, self.params, cache.kv, batch), self.value_matrices)
        return self.out.forward(x, context)


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(LayerSpec[LatentAttention]):
    heads: int
    query_rank: int | None
    latent_size: int
    plain_size: int  # of the part of a query or a key that has no RoPE
    rope_size: int
    value_size: int
    scale: float  # of the scores
    rope: Rope
    interleaved: bool  # RoPE rotates neighbouring dimensions together
    bias: bool

    def projections(self, scope: Scope) -> list[Projection]:
        """Any `q_a_proj`, then the queries, the latent, `kv_b_proj` and the output."""
        heads, hidden = scope.partition.heads_of(self.heads, "query heads"), scope.hidden_size

        def by_head(module: str, size: int, inputs: int) -> WeightSlice:
            name = f"{scope.prefix}self_attn.{module}"
            return WeightSlice.of(name, self.heads * size, inputs, scaled(heads, size))

        name, rank = "q_b_proj" if self.query_rank else "q_proj", self.query_rank
        queries = by_head(name, self.plain_size + self.rope_size, rank or hidden)
        key_size = self.latent_size + self.rope_size
        latent = scope.replicated("self_attn.kv_a_proj_with_mqa", key_size, self.bias)
        expansion = by_head("kv_b_proj", self.plain_size + self.value_size, self.latent_size)
        values = self.heads * self.value_size, scaled(heads, self.value_size)
        return [
            *([scope.replicated("self_attn.q_a_proj", rank, self.bias)] if rank else []),
            Projection([self._rope_first(queries, self.plain_size)], False, "column"),
            replace(latent, slices=[self._rope_first(latent.slices[0], self.latent_size)]),
            Projection([expansion], False, "column", keeps_floats=True),
            scope.row_parallel("self_attn.o_proj", *values, self.bias),
        ]

    def lora_projections(self, scope: Scope) -> list[Projection]:
        """`kv_b_proj` never runs as one matmul."""
        return [matmul for matmul in self.projections(scope) if not matmul.keeps_floats]

    def load(self, loader: LayerLoader, scope: Scope) -> LatentAttention:
        *down, queries, latent, expansion, out = self.projections(scope)
        prefix, (part,), query_down = f"{scope.prefix}self_attn.", expansion.slices, None
        if self.query_rank:
            norm = loader.norm(f"{prefix}q_a_layernorm", self.query_rank)
            query_down = loader.linear(down[0]), replace(norm, eps=_NORM_EPS)
        # Even a dry run needs a whole head.
        weights = replace(loader, dry_run=False).floats(
            replace(part, rows=part.rows[: self.plain_size + self.value_size])
            if loader.dry_run
            else part
        )
        keys, values = weights.unflatten(0, (-1, self.plain_size + self.value_size)).split(
            [self.plain_size, self.value_size], 1
        )
        count = len(scope.partition.part_of(self.heads))
        heads = Heads(count, 1, self.rope_size + self.latent_size, count, latent=self.latent_size)
        norm_weight = loader.vector(f"{prefix}kv_a_layernorm.weight", self.latent_size)
        return LatentAttention(
            query_down,
            loader.linear(queries),
            loader.linear(latent),
            QkNorm(norm_weight, _NORM_EPS, None),
            loader.head_matrices(keys.mT, part.module),
            AttentionParams(heads, self.scale),
            self.rope,
            loader.head_matrices(values, part.module),
            loader.linear(out),
        )

    def _rope_first(self, part: WeightSlice, before: int) -> WeightSlice:
        """The kernels rotate a head's first dimensions, with the two of a pair far apart."""
        rope = torch.arange(before, before + self.rope_size)
        rope = rope.view(-1, 2).T.flatten() if self.interleaved else rope
        return part.reordered(torch.cat([rope, torch.arange(before)]))
