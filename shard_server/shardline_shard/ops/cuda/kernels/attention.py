"""Paged attention for any mix of prefill and decode.

A program takes a *tile*, a few consecutive tokens of one sequence, with all the query heads of one
KV head, so each key is read once for all of them. When tiles are too few to fill the GPU, each
context is split over several programs, and a second kernel merges their parts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.kv_cache import format_of, read
from shardline_shard.ops.cuda.kernels.launch import launch
from shardline_shard.ops.interface import BLOCK_SIZE, AttentionParams, Batch, Heads, KvCache

_MOST_SPLITS = 16
_LOG2_E = tl.constexpr(1.4426950408889634)


def tile_tokens(heads: Heads) -> int:
    """The most tokens in one of `Batch.tiles`."""
    return max(1, 64 // int(triton.next_power_of_2(heads.group)))


def attend(
    qkv: Tensor, attention: AttentionParams, cache: KvCache, batch: Batch, processors: int
) -> Tensor:
    heads = attention.heads
    rows, group = len(qkv), triton.next_power_of_2(heads.group)
    tiles = rows if batch.tiles is None else len(batch.tiles)
    splits = max(1, min(_MOST_SPLITS, 2 * processors // (tiles * heads.kv)))
    width = max(16, triton.next_power_of_2(heads.size))
    out = qkv.new_empty(rows, heads.query * heads.size)
    parts = sums = None
    if splits > 1:
        parts = qkv.new_empty(rows * heads.query, splits, heads.size, dtype=torch.float32)
        sums = qkv.new_empty(rows * heads.query, splits, dtype=torch.float32)
    launch(
        _attend, (tiles, heads.kv, splits), qkv, cache.data, cache.scales, out, parts, sums,
        batch.tiles,
        batch.positions, batch.slots, batch.block_tables, batch.block_tables.stride(0),
        attention.scale, attention.sinks, attention.slopes, attention.kv_scales,
        WINDOW=attention.window, CAP=attention.cap, **format_of(cache),
        QUERY=heads.query, KV=heads.kv, SIZE=heads.size, GROUP=heads.group, SKIPPED=heads.skipped,
        BLOCK_G=group, BLOCK_M=max(group, 16 if batch.tiles is None else 64),
        BLOCK_N=64 if width <= 128 else 32, BLOCK_D=width, PAGE=BLOCK_SIZE, num_stages=3,
    )  # fmt: skip
    if parts is not None:
        launch(
            _merge, (len(parts),), parts, sums, out, splits,
            SIZE=heads.size, BLOCK_S=_MOST_SPLITS, BLOCK_D=width,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    qkv: tl.tensor, cache: tl.tensor, scales: tl.tensor, out: tl.tensor, parts: tl.tensor,
    sums: tl.tensor, tiles: tl.tensor, positions: tl.tensor, slots: tl.tensor, tables: tl.tensor,
    table_stride: tl.tensor, scale: tl.tensor, sinks: tl.tensor, slopes: tl.tensor,
    fp8_scales: tl.tensor,
    WINDOW: tl.constexpr, CAP: tl.constexpr, LEVELS: tl.constexpr, MANTISSA: tl.constexpr,
    QUERY: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr, GROUP: tl.constexpr,
    SKIPPED: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    if tiles is None:
        first, count = tl.program_id(0), 1
    else:
        first = tl.load(tiles + 2 * tl.program_id(0))
        count = tl.load(tiles + 2 * tl.program_id(0) + 1)
    start = tl.load(positions + first)
    table = tables + tl.load(slots + first).to(tl.int64) * table_stride

    m, d = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    token, head = m // BLOCK_G, kv_head * GROUP + m % BLOCK_G - SKIPPED
    real = (token < count) & (m % BLOCK_G < GROUP) & (head >= 0) & (head < QUERY)
    row, inside = (first + token).to(tl.int64), real[:, None] & (d < SIZE)
    q = tl.load(qkv + (row * (QUERY + 2 * KV) + head)[:, None] * SIZE + d, inside, 0.0)

    earliest = tl.maximum(start + 1 - WINDOW, 0) if WINDOW > 0 else start * 0
    span = tl.cdiv(tl.cdiv(start + count - earliest, splits), BLOCK_N) * BLOCK_N
    end = tl.minimum(start + count, earliest + (split + 1) * span)
    if MANTISSA > 0 and fp8_scales is not None:
        scale *= tl.load(fp8_scales + kv_head)
    # Finite, so that a query which sees no key of its split stays free of NaN.
    peak = tl.full([BLOCK_M], -1e30, tl.float32)
    mass = tl.zeros([BLOCK_M], tl.float32)
    mixed = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    if sinks is not None:  # a key without a value, which only the first split counts
        peak = tl.where(split == 0, tl.load(sinks + head, real, 0.0) * _LOG2_E, peak)
        mass = tl.where(split == 0, 1.0, mass)
    for base in range(earliest + split * span, end, BLOCK_N):
        n = base + tl.arange(0, BLOCK_N)
        cache_index = tl.load(table + n // PAGE, n < end, 0).to(tl.int64) * PAGE + n % PAGE
        stored, distance = (n < end)[:, None] & (d < SIZE), (start + token)[:, None] - n[None, :]
        keys = read(cache, cache_index, kv_head, d, stored, 0, KV, SIZE, LEVELS, MANTISSA)
        scores = tl.dot(q, tl.trans(keys.to(q.dtype))) * scale
        if LEVELS > 0:
            scores *= tl.load(scales + cache_index * 2 * KV + kv_head, n < end, 0.0)[None, :]
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        if slopes is not None:
            scores -= tl.load(slopes + head, real, 0.0)[:, None] * distance
        visible = (n < end)[None, :] & (distance >= 0)
        if WINDOW > 0:
            visible &= distance < WINDOW
        scores = tl.where(visible, scores * _LOG2_E, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        values = read(cache, cache_index, kv_head, d, stored, 1, KV, SIZE, LEVELS, MANTISSA)
        if LEVELS > 0:
            values *= tl.load(scales + (cache_index * 2 + 1) * KV + kv_head, n < end, 0.0)[:, None]
        mixed = tl.dot(weights.to(q.dtype), values.to(q.dtype), mixed * shrink[:, None])
        mass = mass * shrink + tl.sum(weights, 1)
        peak = higher
    if MANTISSA > 0 and fp8_scales is not None:
        mixed *= tl.load(fp8_scales + KV + kv_head)

    mass = tl.where(mass == 0, 1.0, mass)
    at = row * QUERY + head
    if parts is None:
        tl.store(out + at[:, None] * SIZE + d, mixed / mass[:, None], inside)
    else:
        at = at * splits + split
        tl.store(parts + at[:, None] * SIZE + d, mixed / mass[:, None], inside)
        tl.store(sums + at, peak + tl.log2(mass), real)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor, sums: tl.tensor, out: tl.tensor, splits: tl.tensor,
    SIZE: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64)
    split, d = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    logs = tl.load(sums + at * splits + split, split < splits, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    inside = (split < splits)[:, None] & (d < SIZE)[None, :]
    own = tl.load(parts + (at * splits + split)[:, None] * SIZE + d[None, :], inside, 0.0)
    tl.store(out + at * SIZE + d, tl.sum(own * weights[:, None], 0) / tl.sum(weights), d < SIZE)
