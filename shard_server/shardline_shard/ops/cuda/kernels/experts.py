"""A mixture of experts as one grouped product. Nothing here tells the host who was chosen."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.launch import launch
from shardline_shard.ops.cuda.kernels.quantized import _SLICE, _slice, _words, layout_of
from shardline_shard.ops.cuda.packing import Stack
from shardline_shard.ops.interface import Routing

_BLOCK_N = 64


def route(
    logits: Tensor, routing: Routing, score_correction_bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The experts [rows, chosen], and their weights."""
    ids = logits.new_empty(len(logits), routing.top_k, dtype=torch.int32)
    weights = logits.new_empty(ids.shape)
    launch(
        _route, (len(logits),), logits, score_correction_bias, ids, weights,
        EXPERTS=routing.experts, CHOSEN=routing.top_k, SIGMOID=routing.sigmoid,
        NORMALIZED=routing.renormalize, BLOCK_E=triton.next_power_of_2(routing.experts),
        BLOCK_C=triton.next_power_of_2(routing.top_k), num_warps=1,
    )  # fmt: skip
    return ids, weights


@triton.jit
def _route(
    logits: tl.tensor, score_correction_bias: tl.tensor, ids: tl.tensor, weights: tl.tensor,
    EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZED: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    row, e, c = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_C)
    x = tl.load(logits + row * EXPERTS + e, e < EXPERTS, float("-inf"))
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    ranks = tl.where(scores == scores, scores, 0.0)  # a NaN must still choose real experts
    if score_correction_bias is not None:
        ranks += tl.load(score_correction_bias + e, e < EXPERTS, 0.0)
    ranks = tl.where(e < EXPERTS, ranks, float("-inf"))
    picked, own = tl.zeros([BLOCK_C], tl.int32), tl.zeros([BLOCK_C], tl.float32)
    for j in tl.static_range(CHOSEN):
        best = tl.argmax(ranks, 0)
        picked = tl.where(c == j, best, picked)
        own = tl.where(c == j, tl.sum(tl.where(e == best, scores, 0.0)), own)
        ranks = tl.where(e == best, float("-inf"), ranks)
    if NORMALIZED:
        own /= tl.sum(own)
    tl.store(ids + row * CHOSEN + c, picked, c < CHOSEN)
    tl.store(weights + row * CHOSEN + c, own, c < CHOSEN)


def grouped(
    x: Tensor, stack: Stack, order: Tensor, ends: Tensor, weights: Tensor | None = None
) -> Tensor:
    """Gives [picks, outputs], each times its weight. `x` has a row for each pick or each token.

    `order` lists the picks by expert, and `ends` where each expert's end in that list.
    """
    picks, count, (outputs, inputs) = len(order), len(ends), stack.shape
    height = 16 if picks <= 16 * count else 64
    layout: dict[str, Any] = {"N": outputs, "K": inputs, "STRIDE": outputs, "BITS": 16}
    layout |= {"GROUP": 0, "RUN": 0, "ZERO_STEP": 0, "FLOATS": True}
    out = x.new_empty(picks, outputs)
    # Each expert may end in a tile that is not full.
    grid = (triton.cdiv(outputs, _BLOCK_N), min(picks, picks // height + count))
    launch(
        _grouped, grid, x, stack.words, stack.scales, stack.zeros, stack.units, stack.gather,
        stack.bias, order, ends, weights, out, EXPERTS=count, SHARED=picks // len(x), INPUTS=inputs,
        BLOCK_E=triton.next_power_of_2(count), BLOCK_M=height, BLOCK_N=_BLOCK_N,
        **(layout if stack.scales is None else layout_of(stack)),
    )  # fmt: skip
    return out


@triton.jit
def _grouped(
    x: tl.tensor, words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, units: tl.tensor,
    gather: tl.tensor, bias: tl.tensor, order: tl.tensor, ends: tl.tensor, weights: tl.tensor,
    out: tl.tensor, EXPERTS: tl.constexpr, SHARED: tl.constexpr, INPUTS: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, STRIDE: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    RUN: tl.constexpr, ZERO_STEP: tl.constexpr, FLOATS: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    tile, e = tl.program_id(1), tl.arange(0, BLOCK_E)
    stops = tl.load(ends + e, e < EXPERTS, 0)
    starts = tl.load(ends + e - 1, (e > 0) & (e < EXPERTS), 0)
    tiles = tl.cdiv(stops - starts, BLOCK_M)
    before = tl.cumsum(tiles, 0) - tiles
    own = (before <= tile) & (tile < before + tiles)
    end = tl.sum(tl.where(own, stops, 0))
    if end == 0:
        return
    expert = tl.sum(tl.where(own, e, 0)).to(tl.int64)
    m = tl.sum(tl.where(own, starts + (tile - before) * BLOCK_M, 0)) + tl.arange(0, BLOCK_M)
    pick, real = tl.load(order + m, m < end, 0).to(tl.int64)[None, :], (m < end)[None, :]
    x += pick // SHARED * INPUTS
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    if scales is None:
        rows = words + (expert * N + n)[:, None] * K
        for base in range(0, K, 64):
            k = base + tl.arange(0, 64)
            inputs = tl.load(x + k[:, None], real & (k < K)[:, None], 0.0)
            left = tl.load(rows + k[None, :], (n < N)[:, None] & (k < K)[None, :], 0.0)
            total = tl.dot(left, inputs, total)
    else:
        steps: tl.constexpr = (K * BITS + 32 * _SLICE - 1) // (32 * _SLICE)
        words += expert * (steps * STRIDE * _SLICE)
        scales += expert * (K // GROUP * STRIDE)
        zeros += expert * (K // GROUP * STRIDE)
        unit = tl.load(units + expert)
        for i in range(steps):
            step = tl.zeros([], tl.int32) + i
            packed = _words(words, step, n, K, STRIDE, BITS)
            for field in tl.static_range(32 // BITS):
                k = (step * (32 // BITS) + field) * _SLICE + tl.arange(0, _SLICE)[:, None]
                if gather is not None:
                    k = tl.load(gather + expert * K + k, k < K, INPUTS)
                inputs = tl.load(x + k, real & (k < INPUTS), 0.0)
                left = _slice(
                    packed, scales, zeros, unit, step, n, field,
                    K, STRIDE, BITS, GROUP, RUN, ZERO_STEP, FLOATS,
                )  # fmt: skip
                total = tl.dot(left.to(inputs.dtype), inputs, total)
    column = n[:, None]
    if bias is not None:
        total += tl.load(bias + expert * N + column, column < N, 0.0).to(tl.float32)
    if weights is not None:
        total *= tl.load(weights + pick, real, 0.0)
    tl.store(out + pick * N + column, total, real & (column < N))
