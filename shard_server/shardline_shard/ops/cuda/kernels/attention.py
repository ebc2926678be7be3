"""Paged attention for any mix of prefill and decode.

A program takes a *tile*, a few consecutive tokens of one sequence, with all the query heads of one
KV head, so each key is read once for all of them. When tiles are too few to fill the GPU, each
context is split over several programs, and a second kernel merges their parts.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.launch import launch
from shardline_shard.ops.interface import BLOCK_SIZE, Batch, Heads

_MOST_SPLITS = 16


def tile_tokens(heads: Heads) -> int:
    """The most tokens in one of `Batch.tiles`."""
    return max(1, 64 // int(triton.next_power_of_2(heads.group)))


def store(qkv: Tensor, heads: Heads, pages: Tensor, batch: Batch, rope: Tensor | None) -> None:
    """Rotates the queries in place, and writes rotated keys and the values to their pages."""
    count, half = heads.query + 2 * heads.kv, 0 if rope is None else rope.shape[1] // 2
    launch(
        _store, (len(qkv), triton.cdiv(count, 16)), qkv, pages, rope,
        batch.positions, batch.seats, batch.block_tables, batch.block_tables.stride(0),
        QUERY=heads.query, KV=heads.kv, SIZE=heads.size, HALF=half,
        BLOCK_H=16, BLOCK_D=triton.next_power_of_2(heads.size), PAGE=BLOCK_SIZE,
    )  # fmt: skip


@triton.jit(do_not_specialize=["table_stride"])
def _store(
    qkv: tl.tensor, pages: tl.tensor, rope: tl.tensor,
    positions: tl.tensor, seats: tl.tensor, tables: tl.tensor, table_stride: tl.tensor,
    QUERY: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row).to(tl.int64)
    block = tl.load(tables + tl.load(seats + row).to(tl.int64) * table_stride + position // PAGE)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    d = tl.arange(0, BLOCK_D)[None, :]
    source = qkv + (row * (QUERY + 2 * KV) + head) * SIZE
    target = pages + ((block.to(tl.int64) * PAGE + position % PAGE) * 2 * KV + head - QUERY) * SIZE
    cached = (head >= QUERY) & (head < QUERY + 2 * KV)

    rotates = head < QUERY + KV
    plain = cached & (d < SIZE) & ~(rotates & (d < 2 * HALF))
    tl.store(target + d, tl.load(source + d, plain, 0.0), plain)
    if rope is not None:
        pair = rotates & (d < HALF)
        cos = tl.load(rope + position * 2 * HALF + d, d < HALF, 0.0)
        sin = tl.load(rope + position * 2 * HALF + HALF + d, d < HALF, 0.0)
        a = tl.load(source + d, pair, 0.0).to(tl.float32)
        b = tl.load(source + HALF + d, pair, 0.0).to(tl.float32)
        tl.debug_barrier()  # several warps may hold one element; all read before any writes
        tl.store(source + d, a * cos - b * sin, pair & ~cached)
        tl.store(source + HALF + d, b * cos + a * sin, pair & ~cached)
        tl.store(target + d, a * cos - b * sin, pair & cached)
        tl.store(target + HALF + d, b * cos + a * sin, pair & cached)


def attend(
    qkv: Tensor, heads: Heads, scale: float, pages: Tensor, batch: Batch, processors: int
) -> Tensor:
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
        _attend, (tiles, heads.kv, splits), qkv, pages, out, parts, sums, batch.tiles,
        batch.positions, batch.seats, batch.block_tables, batch.block_tables.stride(0),
        scale * math.log2(math.e),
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
    qkv: tl.tensor, pages: tl.tensor, out: tl.tensor, parts: tl.tensor, sums: tl.tensor,
    tiles: tl.tensor, positions: tl.tensor, seats: tl.tensor, tables: tl.tensor,
    table_stride: tl.tensor, scale: tl.tensor,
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
    table = tables + tl.load(seats + first).to(tl.int64) * table_stride

    m, d = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    token, head = m // BLOCK_G, kv_head * GROUP + m % BLOCK_G - SKIPPED
    real = (token < count) & (m % BLOCK_G < GROUP) & (head >= 0) & (head < QUERY)
    row, inside = (first + token).to(tl.int64), real[:, None] & (d < SIZE)
    q = tl.load(qkv + (row * (QUERY + 2 * KV) + head)[:, None] * SIZE + d, inside, 0.0)

    span = tl.cdiv(tl.cdiv(start + count, splits), BLOCK_N) * BLOCK_N
    end = tl.minimum(start + count, (split + 1) * span)
    # Finite, so that a query which sees no key of its split stays free of NaN.
    peak = tl.full([BLOCK_M], -1e30, tl.float32)
    mass = tl.zeros([BLOCK_M], tl.float32)
    mixed = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for base in range(split * span, end, BLOCK_N):
        n = base + tl.arange(0, BLOCK_N)
        slot = tl.load(table + n // PAGE, n < end, 0).to(tl.int64) * PAGE + n % PAGE
        keys = pages + (slot[:, None] * 2 * KV + kv_head) * SIZE + d
        stored = (n < end)[:, None] & (d < SIZE)
        scores = tl.dot(q, tl.trans(tl.load(keys, stored, 0.0))) * scale
        visible = (n < end)[None, :] & (n[None, :] <= (start + token)[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        values = tl.load(keys + KV * SIZE, stored, 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * shrink[:, None])
        mass = mass * shrink + tl.sum(weights, 1)
        peak = higher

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
