"""Attention with no causal mask and no cache, in plain torch."""

import torch
from torch import Tensor

from shardline_shard.ops.interface import Heads

_MAX_QUERIES = 512  # taken at a time, which bounds the scores' memory


def full_attention(
    qkv: Tensor, heads: Heads, scale: float, segments: Tensor, bias: Tensor | None
) -> Tensor:
    by_head = qkv.view(len(qkv), -1, heads.size)
    queries, keys, values = torch.split(by_head, [heads.query, heads.kv, heads.kv], 1)
    kv_head = (torch.arange(heads.query, device=qkv.device) + heads.skipped) // heads.queries_per_kv
    keys, values, out = keys[:, kv_head], values[:, kv_head], queries.new_empty(queries.shape)
    for first, end in segments.unique_consecutive(dim=0).tolist():
        context = torch.arange(first, end, device=qkv.device)
        for rows in context.split(_MAX_QUERIES):
            scores = torch.einsum("qhd,khd->hqk", queries[rows], keys[first:end]) * scale
            if bias is not None:
                reach = bias.shape[1] // 2
                scores += bias[:, (context - rows[:, None]).clamp(-reach, reach) + reach]
            out[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values[first:end])
    return out.flatten(1)
