"""Paged attention for any mix of prefill and decode.

A program takes a *tile*, a few consecutive tokens of one sequence, with all the query heads of one
KV head, so each key is read once for all of them. If heads are too wide for that, several programs
share the tile's queries. `attention_plan` may also split a tile's context over several programs. A
second kernel then merges their partial results, as in Flash-Decoding.

A latent key's first EXTRA dimensions are multiplied apart, so that the rest can serve as its value.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.attention_plan import KV_PARTITION, plan, read_item
from shardline_shard.ops.cuda.kernels.kv_cache import format_constants, read
from shardline_shard.ops.cuda.kernels.launch import await_inputs, launch
from shardline_shard.ops.interface import BLOCK_SIZE, AttentionParams, Batch, Heads, KvCache

LOG2_E = tl.constexpr(1.4426950408889634)
_NO_SCORE = tl.constexpr(-1e30)  # not -inf, which would give NaN for a query that sees no key


def tile_tokens(heads: Heads) -> int:
    """The maximum number of tokens in one entry of `Batch.tiles`."""
    return max(1, 64 // int(triton.next_power_of_2(heads.queries_per_kv)))


def attend(
    qkv: Tensor,
    params: AttentionParams,
    cache: KvCache,
    batch: Batch,
    num_sms: int,
    deterministic: bool,
) -> Tensor:
    heads, key = params.heads, (params.window, params.heads.kv, params.sees_ahead)
    if (items := batch.attention_plans.get(key)) is None:
        items = batch.attention_plans[key] = plan(batch, params, num_sms, deterministic)
    tiles = len(qkv if batch.tiles is None else batch.tiles)
    extra, group = len(items) - tiles, triton.next_power_of_2(heads.queries_per_kv)
    width, head_size = max(16, triton.next_power_of_2(heads.value_size)), heads.value_size
    # The order of a row's sums depends on the tile's height, so --deterministic has only one.
    tile_m = max(group, 16 if batch.tiles is None and not deterministic else 64)
    queries = group if batch.tiles is None else tile_m  # that a tile can have
    block_m = min(tile_m, max(16, 64 * 256 // width))
    is_large = block_m * width > 64 * 128  # for the shared memory and registers of smaller cards

    out = qkv.new_empty(len(qkv), heads.query * head_size)
    partials = qkv.new_empty((2 * extra, heads.kv, tile_m, head_size), dtype=torch.float32)
    softmaxes = partials.new_empty(*partials.shape[:-1], 2)  # running max, exp sum
    tensors, format = (out, items, partials, softmaxes, params.sinks), format_constants(cache)
    constants: dict[str, Any] = {
        "Q_HEADS": heads.query, "KV_HEADS": heads.kv, "HEAD_SIZE": head_size,
        "GROUP": heads.queries_per_kv, "SKIPPED": heads.skipped, "BLOCK_G": group,
        "TILE_M": tile_m, "BLOCK_D": width, "MANTISSA": format["MANTISSA"],
    }  # fmt: skip
    launch(
        _attend, (heads.kv, len(items), triton.cdiv(queries, block_m)), *tensors, params.kv_scales,
        qkv, cache.data, cache.scales, batch.block_tables, batch.block_tables.stride(0),
        params.scale, params.slopes, batch.last_keys(params) if params.sees_ahead else None,
        STRIDE=qkv.stride(0), EXTRA=heads.size - head_size,
        BLOCK_E=max(16, triton.next_power_of_2(heads.size - head_size)), WINDOW=params.window,
        CAP=params.cap, BOOST=params.boost, BOOST_PERIOD=params.boost_period,
        LEVELS=format["LEVELS"], STRIDES=format["STRIDES"],
        PARTITION=KV_PARTITION if deterministic else 0, KV_BLOCK=BLOCK_SIZE, **constants,
        BLOCK_M=block_m, BLOCK_N=min(64, max(16, 64 * 128 // width)),
        num_stages=2 if is_large or width > 256 else 3,
        num_warps=8 if (is_large and deterministic) or width > 256 else 4,
    )  # fmt: skip
    block_q = min(queries, 16)
    grid = heads.kv, extra, queries // block_q
    launch(_merge, grid, *tensors, params.kv_scales, tiles, BLOCK_Q=block_q, **constants)
    return out


@triton.jit
def _queries(
    m: tl.tensor, first_row: tl.tensor, count: tl.tensor, Q_HEADS: tl.constexpr,
    GROUP: tl.constexpr, SKIPPED: tl.constexpr, BLOCK_G: tl.constexpr,
) -> Any:  # fmt: skip
    """Each query `m` of a tile is a token and a query head. Gives its row, head and validity."""
    token, head = m // BLOCK_G, tl.program_id(0) * GROUP + m % BLOCK_G - SKIPPED
    valid = (token < count) & (m % BLOCK_G < GROUP) & (head >= 0) & (head < Q_HEADS)
    return (first_row + token).to(tl.int64), head, valid


@triton.jit
def no_keys(QUERIES: tl.constexpr, BLOCK_D: tl.constexpr) -> Any:
    """The state of an online softmax: its running max, its exp sum, and the weighted values."""
    zeros = tl.zeros([QUERIES], tl.float32)
    return zeros + _NO_SCORE, zeros, tl.zeros([QUERIES, BLOCK_D], tl.float32)


@triton.jit
def _combine(first: tl.tuple, second: tl.tuple) -> Any:
    """The multiply-adds are explicit, so that both kernels round alike."""
    new_max = tl.maximum(first[0], second[0])
    a, b = tl.exp2(first[0] - new_max), tl.exp2(second[0] - new_max)
    acc = tl.fma(second[2], b[:, None].broadcast_to(second[2].shape), first[2] * a[:, None])
    return new_max, tl.fma(second[1], b, first[1] * a), acc


@triton.jit
def _finish(
    state: tl.tuple, out: tl.tensor, sinks: tl.tensor, fp8_scales: tl.tensor, row: tl.tensor,
    head: tl.tensor, valid: tl.tensor, Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr, MANTISSA: tl.constexpr,
) -> None:  # fmt: skip
    running_max, exp_sum, acc = state
    if sinks is not None:  # a sink is a key without a value
        sink = tl.fma(tl.load(sinks + head, valid, 0.0), LOG2_E, -running_max)
        exp_sum += tl.exp2(tl.minimum(sink, 100.0))
    acc /= tl.where(valid, exp_sum, 1.0)[:, None]
    if MANTISSA > 0 and fp8_scales is not None:
        acc *= tl.load(fp8_scales + KV_HEADS + tl.program_id(0))
    d = tl.arange(0, acc.shape[1])[None, :]
    tl.store(
        out + (row * Q_HEADS + head)[:, None] * HEAD_SIZE + d, acc, valid[:, None] & (d < HEAD_SIZE)
    )


@triton.jit(do_not_specialize=["table_stride", "last_keys"])
def _attend(
    out: tl.tensor, items: tl.tensor, partials: tl.tensor, softmaxes: tl.tensor, sinks: tl.tensor,
    fp8_scales: tl.tensor, qkv: tl.tensor, cache: tl.tensor, scales: tl.tensor,
    block_tables: tl.tensor, table_stride: tl.tensor, scale: tl.tensor, slopes: tl.tensor,
    last_keys: tl.tensor, STRIDE: tl.constexpr, EXTRA: tl.constexpr, BLOCK_E: tl.constexpr,
    BOOST: tl.constexpr, BOOST_PERIOD: tl.constexpr, STRIDES: tl.constexpr, TILE_M: tl.constexpr,
    WINDOW: tl.constexpr, CAP: tl.constexpr, LEVELS: tl.constexpr, MANTISSA: tl.constexpr,
    PARTITION: tl.constexpr, Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    GROUP: tl.constexpr, SKIPPED: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, KV_BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """An online softmax in base 2, over one item's keys. It writes `out` or a partial result."""
    await_inputs(PDL)
    kv_head = tl.program_id(0)
    first_row, count, position, slot, start, end, splits, place = read_item(items, tl.program_id(1))
    if tl.program_id(2) * BLOCK_M >= count * BLOCK_G:
        return
    m, d = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    row, head, valid = _queries(m, first_row, count, Q_HEADS, GROUP, SKIPPED, BLOCK_G)
    inside = valid[:, None] & (d < HEAD_SIZE)
    queries = qkv + (row * STRIDE + head * (EXTRA + HEAD_SIZE))[:, None]
    q, e = tl.load(queries + EXTRA + d, inside, 0.0), tl.arange(0, BLOCK_E)[None, :]
    q_extra = tl.load(queries + e, valid[:, None] & (e < EXTRA), 0.0) if EXTRA > 0 else None
    if MANTISSA > 0 and fp8_scales is not None:
        scale *= tl.load(fp8_scales + kv_head)
    slope = None if slopes is None else tl.load(slopes + head, valid, 0.0)
    table, positions = block_tables + slot.to(tl.int64) * table_stride, position + m // BLOCK_G
    last = None if last_keys is None else tl.load(last_keys + row, valid, 0)
    oldest = position + 1 - WINDOW  # blocks before this key may have been freed
    if BOOST > 0:
        scale *= 1 + BOOST * tl.log(1.0 + positions // BOOST_PERIOD)[:, None]

    if PARTITION:
        state = no_keys(BLOCK_M, BLOCK_D)
        for edge in range(start // PARTITION * PARTITION, end, PARTITION):
            part = _attend_to_keys(
                q, q_extra, positions, last, scale, slope, cache, scales, table, oldest,
                tl.maximum(start, edge), tl.minimum(end, edge + PARTITION), WINDOW, CAP, LEVELS,
                MANTISSA, STRIDES, KV_HEADS, HEAD_SIZE, EXTRA, BLOCK_N, KV_BLOCK,
            )  # fmt: skip
            state = _combine(state, part)
    else:
        state = _attend_to_keys(
            q, q_extra, positions, last, scale, slope, cache, scales, table, oldest, start, end,
            WINDOW, CAP, LEVELS, MANTISSA, STRIDES, KV_HEADS, HEAD_SIZE, EXTRA, BLOCK_N, KV_BLOCK,
        )  # fmt: skip
    if splits == 1:
        _finish(
            state, out, sinks, fp8_scales, row, head, valid, Q_HEADS, KV_HEADS, HEAD_SIZE, MANTISSA
        )
    else:
        at = (place * KV_HEADS + kv_head) * TILE_M + m
        tl.store(softmaxes + 2 * at, state[0], valid)
        tl.store(softmaxes + 2 * at + 1, state[1], valid)
        tl.store(partials + at[:, None] * HEAD_SIZE + d, state[2], inside)


@triton.jit
def _attend_to_keys(
    q: tl.tensor, q_extra: tl.tensor, positions: tl.tensor, last: tl.tensor, scale: tl.tensor,
    slope: tl.tensor, cache: tl.tensor, scales: tl.tensor, table: tl.tensor, oldest: tl.tensor,
    start: tl.tensor, end: tl.tensor, WINDOW: tl.constexpr, CAP: tl.constexpr, LEVELS: tl.constexpr,
    MANTISSA: tl.constexpr, STRIDES: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    EXTRA: tl.constexpr, BLOCK_N: tl.constexpr, KV_BLOCK: tl.constexpr,
) -> Any:  # fmt: skip
    kv_head, d = tl.program_id(0), tl.arange(0, q.shape[1])[None, :]
    running_max, exp_sum, acc = no_keys(q.shape[0], q.shape[1])
    offsets = tl.arange(0, BLOCK_N)
    # Blocks are looked up a turn early. Otherwise that would use up a stage of Triton's pipeline.
    next_block = tl.load(table + (start + offsets) // KV_BLOCK, start + offsets < end, 0)
    for base in range(start, end, BLOCK_N):
        n = base + offsets
        block, place = next_block.to(tl.int64), offsets % KV_BLOCK
        next_block = tl.load(table + (n + BLOCK_N) // KV_BLOCK, n + BLOCK_N < end, 0)
        at = block * STRIDES[0] + place * STRIDES[1] + kv_head * (EXTRA + HEAD_SIZE)
        heads = cache + at[:, None]
        stored = (n < end) & (n >= oldest) if WINDOW > 0 else n < end
        mask = stored[:, None] & (d < HEAD_SIZE)
        distance = positions[:, None] - n[None, :]
        keys = read(heads + EXTRA + d, mask, 0, 0, LEVELS, MANTISSA)
        scores = tl.dot(q, tl.trans(keys.to(q.dtype)))
        if EXTRA > 0:
            e = tl.arange(0, q_extra.shape[1])[None, :]
            extra = read(heads + e, stored[:, None] & (e < EXTRA), 0, 0, LEVELS, MANTISSA)
            scores = tl.dot(q_extra, tl.trans(extra.to(q.dtype)), scores)
        scores *= scale
        if LEVELS > 0:
            key_scales = scales + block * STRIDES[2] + place * STRIDES[3] + kv_head
            scores *= tl.load(key_scales, stored, 0.0)[None, :]
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        if slope is not None:
            scores -= slope[:, None] * distance
        visible = distance >= 0 if last is None else n[None, :] <= last[:, None]
        if WINDOW > 0:
            visible &= distance < WINDOW
        scores = tl.where(visible, scores * LOG2_E, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(running_max - new_max)
        values = keys
        if EXTRA == 0:
            values = read(heads + d, mask, 1, KV_HEADS * HEAD_SIZE, LEVELS, MANTISSA)
        if LEVELS > 0:
            values *= tl.load(key_scales + (0 if EXTRA > 0 else KV_HEADS), stored, 0.0)[:, None]
        acc = tl.dot(weights.to(q.dtype), values.to(q.dtype), acc * rescale[:, None])
        exp_sum = exp_sum * rescale + tl.sum(weights, 1)
        running_max = new_max
    return running_max, exp_sum, acc


@triton.jit(do_not_specialize=["num_tiles"])
def _merge(
    out: tl.tensor, items: tl.tensor, partials: tl.tensor, softmaxes: tl.tensor, sinks: tl.tensor,
    fp8_scales: tl.tensor, num_tiles: tl.tensor, MANTISSA: tl.constexpr, Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, GROUP: tl.constexpr, SKIPPED: tl.constexpr,
    BLOCK_G: tl.constexpr, TILE_M: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The programs of a tile's first extra item combine its partial results, in order."""
    await_inputs(PDL)
    extra = tl.program_id(1)
    first_row, count, _, _, _, _, splits, place = read_item(items, num_tiles + extra)
    if (place != 2 * extra + 1) | (tl.program_id(2) * BLOCK_Q >= count * BLOCK_G):
        return
    m, d = tl.program_id(2) * BLOCK_Q + tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_D)[None, :]
    row, head, valid = _queries(m, first_row, count, Q_HEADS, GROUP, SKIPPED, BLOCK_G)
    state = no_keys(BLOCK_Q, BLOCK_D)
    for base in range(0, splits, 8):
        for i in tl.static_range(8):  # unrolled, so that the loads overlap
            at = ((2 * extra + base + i) * KV_HEADS + tl.program_id(0)) * TILE_M + m
            there = valid & (base + i < splits)
            part = (
                tl.load(softmaxes + 2 * at, there, _NO_SCORE),
                tl.load(softmaxes + 2 * at + 1, there, 0.0),
                tl.load(
                    partials + at[:, None] * HEAD_SIZE + d, there[:, None] & (d < HEAD_SIZE), 0.0
                ),
            )
            state = _combine(state, part)
    _finish(state, out, sinks, fp8_scales, row, head, valid, Q_HEADS, KV_HEADS, HEAD_SIZE, MANTISSA)
