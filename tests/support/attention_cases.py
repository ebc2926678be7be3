"""Inputs for the kernels of encoders, vision towers and image tokens, on any back end."""

from itertools import accumulate, pairwise

import torch

from shardline_shard.layers.rope import Rope
from shardline_shard.ops.interface import Batch, Heads, KvFormat

FULL_HEADS = [
    Heads(3, 3, 32, 1),
    Heads(2, 2, 64, 1),
    Heads(2, 2, 72, 1),
    Heads(4, 2, 80, 3, skipped=1),
    Heads(2, 1, 7, 2),
]


def segments_of(lengths):
    edges = torch.tensor(list(pairwise(accumulate(lengths, initial=0))), dtype=torch.int32)
    return edges.repeat_interleave(torch.tensor(lengths), 0)


def full_attention(ops, qkv, heads, lengths, rope=None, bias=None, exact=True):
    def forward(qkv, segments, rope=None):
        return ops.full_attention(qkv, heads, heads.size**-0.5, segments, rope, bias, exact)

    bias = None if bias is None else bias.to(ops.device)
    inputs = [qkv.to(ops.dtype, copy=True), segments_of(lengths), *([] if rope is None else [rope])]
    return ops.record(forward, *inputs)(len(qkv)).float().cpu().clone()


def rope_and_bias(heads, rows):
    """All of a head but its last dimension or two is rotated, and the bias reaches 20 rows."""
    angles = 6 * torch.rand(rows, (heads.size - 1) // 2)
    return torch.cat([angles.cos(), angles.sin()], 1), torch.randn(heads.query, 41)


def attend_with_images(ops, qkv, params, kv_type, images, cuts, tile=None):
    """Runs one prompt in chunks that end at `cuts`. An image is (first position, end position).

    Its rows see each other, and all of them have the RoPE row of its first.
    """
    positions = torch.arange(len(qkv), dtype=torch.int32)
    rope_rows, last_visible = positions.clone(), positions.clone()
    for first, end in images:
        rope_rows[first:end], last_visible[first:end] = first, end - 1
    blocks = -(-len(qkv) // 16)
    cache = ops.allocate_kv_cache(blocks, params.heads, KvFormat.of(kv_type, params.heads.size))
    cache.data.view(torch.uint8).fill_(255)  # NaN
    tables = torch.arange(blocks, dtype=torch.int32, device=ops.device).flip(0)[None]
    rope = Rope(torch.linspace(0.1, 1, params.heads.size // 2)).table(len(qkv)).to(ops.device)

    def forward(x, positions, slots, rope_rows, last_visible):
        tiles = None
        if tile:
            tiles = [(at, min(tile, len(x) - at)) for at in range(0, len(x), tile)]
            tiles = torch.tensor(tiles, dtype=torch.int32, device=ops.device)
        batch = Batch(
            positions, slots, tables, tiles, rope_rows=rope_rows, last_visible=last_visible
        )
        return ops.attend(ops.store_kv(x, params, cache, batch, rope), params, cache, batch)

    columns = qkv.to(ops.dtype, copy=True), positions, positions * 0, rope_rows, last_visible
    return torch.cat(
        [
            ops.record(forward, *(x[first:end] for x in columns))(end - first).float().cpu().clone()
            for first, end in pairwise([0, *cuts, len(qkv)])
        ]
    )
