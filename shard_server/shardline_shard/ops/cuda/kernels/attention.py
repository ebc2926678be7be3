"""Paged attention for any mix of prefill and decode.

A program takes a *tile*, a few consecutive tokens of one sequence, with all the query heads of one
KV head, so each key is read once for all of them. When there are too few tiles to fill the GPU,
each context is split over several programs, and a second kernel merges their partial results, as in
Flash-Decoding.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.kv_cache import format_constants, read
from shardline_shard.ops.cuda.kernels.launch import launch
from shardline_shard.ops.interface import BLOCK_SIZE, AttentionParams, Batch, Heads, KvCache

_MAX_SPLITS = 16
_LOG2_E = tl.constexpr(1.4426950408889634)


def tile_tokens(heads: Heads) -> int:
    """The maximum number of tokens in one entry of `Batch.tiles`."""
    return max(1, 64 // int(triton.next_power_of_2(heads.queries_per_kv)))


def attend(
    qkv: Tensor, params: AttentionParams, cache: KvCache, batch: Batch, num_sms: int
) -> Tensor:
    heads = params.heads
    rows, group = len(qkv), triton.next_power_of_2(heads.queries_per_kv)
    tiles = rows if batch.tiles is None else len(batch.tiles)
    splits = max(1, min(_MAX_SPLITS, 2 * num_sms // (tiles * heads.kv)))
    width = max(16, triton.next_power_of_2(heads.size))
    out = qkv.new_empty(rows, heads.query * heads.size)
    partials = lse = None
    if splits > 1:
        partials = qkv.new_empty(rows * heads.query, splits, heads.size, dtype=torch.float32)
        lse = qkv.new_empty(rows * heads.query, splits, dtype=torch.float32)
    launch(
        _attend, (tiles, heads.kv, splits), qkv, cache.data, cache.scales, out, partials, lse,
        batch.tiles, batch.positions, batch.slots, batch.block_tables, batch.block_tables.stride(0),
        params.scale, params.sinks, params.slopes, params.kv_scales,
        WINDOW=params.window, CAP=params.cap, **format_constants(cache),
        Q_HEADS=heads.query, KV_HEADS=heads.kv, HEAD_SIZE=heads.size,
        GROUP=heads.queries_per_kv, SKIPPED=heads.skipped,
        BLOCK_G=group, BLOCK_M=max(group, 16 if batch.tiles is None else 64),
        BLOCK_N=64 if width <= 128 else 32, BLOCK_D=width, KV_BLOCK=BLOCK_SIZE, num_stages=3,
    )  # fmt: skip
    if partials is not None:
        launch(
            _merge, (len(partials),), partials, lse, out, splits,
            HEAD_SIZE=heads.size, BLOCK_S=_MAX_SPLITS, BLOCK_D=width,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    qkv: tl.tensor, cache: tl.tensor, scales: tl.tensor, out: tl.tensor, partials: tl.tensor,
    lse: tl.tensor, tiles: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    block_tables: tl.tensor, table_stride: tl.tensor, scale: tl.tensor, sinks: tl.tensor,
    slopes: tl.tensor, fp8_scales: tl.tensor,
    WINDOW: tl.constexpr, CAP: tl.constexpr, LEVELS: tl.constexpr, MANTISSA: tl.constexpr,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, GROUP: tl.constexpr,
    SKIPPED: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr, KV_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """An online softmax in base 2, over one split of the context.

    With one split it writes `out`. With more it writes `partials`, and each one's log-sum-exp to
    `lse`.
    """
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    if tiles is None:
        first_row, count = tl.program_id(0), 1
    else:
        first_row = tl.load(tiles + 2 * tl.program_id(0))
        count = tl.load(tiles + 2 * tl.program_id(0) + 1)
    first_position = tl.load(positions + first_row)
    table = block_tables + tl.load(slots + first_row).to(tl.int64) * table_stride

    # Each of the BLOCK_M queries is a (token, query head) pair.
    m, d = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    token, head = m // BLOCK_G, kv_head * GROUP + m % BLOCK_G - SKIPPED
    valid = (token < count) & (m % BLOCK_G < GROUP) & (head >= 0) & (head < Q_HEADS)
    row, inside = (first_row + token).to(tl.int64), valid[:, None] & (d < HEAD_SIZE)
    q = tl.load(qkv + (row * (Q_HEADS + 2 * KV_HEADS) + head)[:, None] * HEAD_SIZE + d, inside, 0.0)

    window_start = tl.maximum(first_position + 1 - WINDOW, 0) if WINDOW > 0 else first_position * 0
    span = tl.cdiv(tl.cdiv(first_position + count - window_start, splits), BLOCK_N) * BLOCK_N
    end = tl.minimum(first_position + count, window_start + (split + 1) * span)
    if MANTISSA > 0 and fp8_scales is not None:
        scale *= tl.load(fp8_scales + kv_head)
    # Not -inf, which would give NaN for a query that sees no key in this split.
    running_max = tl.full([BLOCK_M], -1e30, tl.float32)
    exp_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    if sinks is not None:  # a sink is a key without a value; only the first split counts it
        running_max = tl.where(split == 0, tl.load(sinks + head, valid, 0.0) * _LOG2_E, running_max)
        exp_sum = tl.where(split == 0, 1.0, exp_sum)
    for base in range(window_start + split * span, end, BLOCK_N):
        n = base + tl.arange(0, BLOCK_N)
        block = tl.load(table + n // KV_BLOCK, n < end, 0).to(tl.int64)
        cache_index = block * KV_BLOCK + n % KV_BLOCK
        mask = (n < end)[:, None] & (d < HEAD_SIZE)
        distance = (first_position + token)[:, None] - n[None, :]
        keys = read(cache, cache_index, kv_head, d, mask, 0, KV_HEADS, HEAD_SIZE, LEVELS, MANTISSA)
        scores = tl.dot(q, tl.trans(keys.to(q.dtype))) * scale
        if LEVELS > 0:
            scores *= tl.load(scales + cache_index * 2 * KV_HEADS + kv_head, n < end, 0.0)[None, :]
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        if slopes is not None:
            scores -= tl.load(slopes + head, valid, 0.0)[:, None] * distance
        visible = (n < end)[None, :] & (distance >= 0)
        if WINDOW > 0:
            visible &= distance < WINDOW
        scores = tl.where(visible, scores * _LOG2_E, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(running_max - new_max)
        values = read(
            cache, cache_index, kv_head, d, mask, 1, KV_HEADS, HEAD_SIZE, LEVELS, MANTISSA
        )
        if LEVELS > 0:
            value_scales = scales + (cache_index * 2 + 1) * KV_HEADS + kv_head
            values *= tl.load(value_scales, n < end, 0.0)[:, None]
        acc = tl.dot(weights.to(q.dtype), values.to(q.dtype), acc * rescale[:, None])
        exp_sum = exp_sum * rescale + tl.sum(weights, 1)
        running_max = new_max
    if MANTISSA > 0 and fp8_scales is not None:
        acc *= tl.load(fp8_scales + KV_HEADS + kv_head)

    exp_sum = tl.where(exp_sum == 0, 1.0, exp_sum)
    at = row * Q_HEADS + head
    if partials is None:
        tl.store(out + at[:, None] * HEAD_SIZE + d, acc / exp_sum[:, None], inside)
    else:
        at = at * splits + split
        tl.store(partials + at[:, None] * HEAD_SIZE + d, acc / exp_sum[:, None], inside)
        tl.store(lse + at, running_max + tl.log2(exp_sum), valid)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partials: tl.tensor, lse: tl.tensor, out: tl.tensor, splits: tl.tensor,
    HEAD_SIZE: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Averages one head's partial results, each weighted by its split's exp sum."""
    at = tl.program_id(0).to(tl.int64)
    split, d = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    split_lse = tl.load(lse + at * splits + split, split < splits, float("-inf"))
    weights = tl.exp2(split_lse - tl.max(split_lse))
    inside = (split < splits)[:, None] & (d < HEAD_SIZE)[None, :]
    partials += (at * splits + split)[:, None] * HEAD_SIZE + d[None, :]
    weighted = tl.sum(tl.load(partials, inside, 0.0) * weights[:, None], 0)
    tl.store(out + at * HEAD_SIZE + d, weighted / tl.sum(weights), d < HEAD_SIZE)
