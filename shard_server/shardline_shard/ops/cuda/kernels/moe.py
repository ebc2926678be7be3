"""MoE routing and a grouped matmul over all experts. The routing never leaves the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.launch import launch
from shardline_shard.ops.cuda.kernels.weights import FLOAT_FORMAT, format_constants, load_weights
from shardline_shard.ops.cuda.packing import StackedExperts
from shardline_shard.ops.interface import Router

_BLOCK_N = 64


def router_logits(x: Tensor, router: Tensor, bias: Tensor | None) -> Tensor:
    """A float32 matmul with one order of summing. cuBLAS chooses its order by the batch."""
    experts, width = router.shape
    out = router.new_empty(len(x), experts)
    grid = len(x), triton.cdiv(experts, 4)
    launch(_router_logits, grid, x, router, bias, out, EXPERTS=experts, WIDTH=width, BLOCK_E=4)
    return out


@triton.jit
def _router_logits(
    x: tl.tensor, router: tl.tensor, bias: tl.tensor, out: tl.tensor,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK_E: tl.constexpr,
) -> None:  # fmt: skip
    row, e = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_E + tl.arange(0, BLOCK_E)
    acc = tl.zeros([BLOCK_E, 1024], tl.float32)
    for base in range(0, WIDTH, 1024):
        k = base + tl.arange(0, 1024)[None, :]
        weights = tl.load(router + e[:, None] * WIDTH + k, (e < EXPERTS)[:, None] & (k < WIDTH), 0)
        acc += weights * tl.load(x + row * WIDTH + k, k < WIDTH, 0.0).to(tl.float32)
    logits = tl.sum(acc, 1)
    if bias is not None:
        logits += tl.load(bias + e, e < EXPERTS, 0.0)
    tl.store(out + row * EXPERTS + e, logits, e < EXPERTS)


def route(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Gives each row's experts and their weights, both [rows, top_k]."""
    routing = router.routing
    ids = logits.new_empty(len(logits), routing.top_k, dtype=torch.int32)
    weights = logits.new_empty(ids.shape)
    launch(
        _route, (len(logits),), logits, router.score_correction_bias, router.scales, ids, weights,
        GROUPS=routing.groups, TOP_GROUPS=routing.top_groups,
        BLOCK_G=triton.next_power_of_2(routing.groups),
        EXPERTS=routing.experts, TOP_K=routing.top_k, SIGMOID=routing.sigmoid,
        RENORMALIZE=routing.renormalize, BLOCK_E=triton.next_power_of_2(routing.experts),
        BLOCK_C=triton.next_power_of_2(routing.top_k), num_warps=1,
    )  # fmt: skip
    return ids, weights


@triton.jit
def _route(
    logits: tl.tensor, score_correction_bias: tl.tensor, scales: tl.tensor, ids: tl.tensor,
    weights: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BLOCK_G: tl.constexpr,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    row, e, c = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_C)
    x = tl.load(logits + row * EXPERTS + e, e < EXPERTS, float("-inf"))
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    corrected = tl.where(scores == scores, scores, 0.0)  # NaN must still give valid ids
    if score_correction_bias is not None:
        corrected += tl.load(score_correction_bias + e, e < EXPERTS, 0.0)
    corrected = tl.where(e < EXPERTS, corrected, float("-inf"))
    if TOP_GROUPS < GROUPS:
        corrected = _in_best_groups(corrected, e // (EXPERTS // GROUPS), TOP_GROUPS, BLOCK_G)
    top_ids, top_weights = tl.zeros([BLOCK_C], tl.int32), tl.zeros([BLOCK_C], tl.float32)
    for j in tl.static_range(TOP_K):
        best = tl.argmax(corrected, 0)
        top_ids = tl.where(c == j, best, top_ids)
        top_weights = tl.where(c == j, tl.sum(tl.where(e == best, scores, 0.0)), top_weights)
        corrected = tl.where(e == best, float("-inf"), corrected)
    if RENORMALIZE:
        top_weights /= tl.sum(top_weights)
    if scales is not None:
        top_weights *= tl.load(scales + top_ids)
    tl.store(ids + row * TOP_K + c, top_ids, c < TOP_K)
    tl.store(weights + row * TOP_K + c, top_weights, c < TOP_K)


@triton.jit
def _in_best_groups(
    scores: tl.tensor, group: tl.tensor, TOP_GROUPS: tl.constexpr, BLOCK_G: tl.constexpr
) -> tl.tensor:
    """Gives the experts of the other groups a score of -inf. `group` has each expert's."""
    g, e = tl.arange(0, BLOCK_G), tl.arange(0, scores.shape[0])
    by_group = tl.where(group[None, :] == g[:, None], scores[None, :], float("-inf"))
    others = tl.where(e[None, :] == tl.argmax(by_group, 1)[:, None], float("-inf"), by_group)
    totals, kept = tl.max(by_group, 1) + tl.max(others, 1), e < 0
    for _ in tl.static_range(TOP_GROUPS):
        best = tl.argmax(totals, 0)
        kept |= group == best
        totals = tl.where(g == best, float("-inf"), totals)
    return tl.where(kept, scores, float("-inf"))


def grouped_matmul(
    x: Tensor, experts: StackedExperts, order: Tensor, ends: Tensor, weights: Tensor | None = None
) -> Tensor:
    """Multiplies each (token, choice) pair by its expert's matrix, to [pairs, outputs].

    `x` has a row for each pair, or one for each token. `order` lists the pairs sorted by expert,
    and `ends` says where each expert's pairs end in it. `weights`, if given, scale the results.
    """
    pairs, num_experts, (outputs, inputs) = len(order), len(ends), experts.shape
    block_m = 16 if pairs <= 16 * num_experts else 64
    is_float = experts.scales is None
    block_k = 64 if is_float else 128
    out = x.new_empty(pairs, outputs)
    # Each expert's last tile may be partly empty, so allow one more tile for each.
    grid = (triton.cdiv(outputs, _BLOCK_N), min(pairs, pairs // block_m + num_experts))
    launch(
        _grouped_matmul, grid, x, experts.words, experts.scales, experts.units,
        experts.gather, experts.bias, order, ends, weights, out,
        EXPERTS=num_experts, PAIRS_PER_ROW=pairs // len(x), INPUTS=inputs, N=outputs,
        K=inputs if is_float else experts.depth, WORDS=experts.words.stride(0),
        BLOCK_E=triton.next_power_of_2(num_experts), BLOCK_M=block_m, BLOCK_N=_BLOCK_N,
        BLOCK_K=block_k, **(FLOAT_FORMAT if is_float else format_constants(experts, block_k)),
        SCALES=0 if experts.scales is None else experts.scales.stride(0),
    )  # fmt: skip
    return out


@triton.jit
def _grouped_matmul(
    x: tl.tensor, words: tl.tensor, scales: tl.tensor, units: tl.tensor, gather: tl.tensor,
    bias: tl.tensor, order: tl.tensor, ends: tl.tensor, weights: tl.tensor, out: tl.tensor,
    EXPERTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, INPUTS: tl.constexpr, N: tl.constexpr,
    K: tl.constexpr, WORDS: tl.constexpr, SCALES: tl.constexpr, BITS: tl.constexpr,
    CODES: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """WORDS and SCALES are the elements that one expert has of each."""
    # Finds the expert that this tile belongs to. A surplus tile has none, and returns.
    tile, e = tl.program_id(1), tl.arange(0, BLOCK_E)
    stops = tl.load(ends + e, e < EXPERTS, 0)
    starts = tl.load(ends + e - 1, (e > 0) & (e < EXPERTS), 0)
    tiles = tl.cdiv(stops - starts, BLOCK_M)
    first_tile = tl.cumsum(tiles, 0) - tiles
    is_expert = (first_tile <= tile) & (tile < first_tile + tiles)
    end = tl.sum(tl.where(is_expert, stops, 0))
    if end == 0:
        return
    expert = tl.sum(tl.where(is_expert, e, 0)).to(tl.int64)
    start = tl.sum(tl.where(is_expert, starts + (tile - first_tile) * BLOCK_M, 0))
    m = start + tl.arange(0, BLOCK_M)
    pair, valid = tl.load(order + m, m < end, 0).to(tl.int64)[None, :], (m < end)[None, :]
    x += pair // PAIRS_PER_ROW * INPUTS
    first_n = tl.program_id(0) * BLOCK_N
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    words += expert * WORDS
    if scales is not None:
        scales += expert * SCALES
    for first_k in range(0, K, BLOCK_K):
        k = first_k + tl.arange(0, BLOCK_K)[:, None]
        if gather is not None:
            k = tl.load(gather + expert * K + k, k < K, INPUTS)
        inputs = tl.load(x + k, valid & (k < INPUTS), 0.0)
        w = load_weights(
            words, scales, first_n, first_k, N, K, inputs.dtype, BITS, CODES, GROUP, RUN,
            BLOCK_N, BLOCK_K, K % BLOCK_K == 0,
        )  # fmt: skip
        acc = tl.dot(w, inputs, acc)
    if units is not None:
        acc *= tl.load(units + expert)
    column = first_n + tl.arange(0, BLOCK_N)[:, None]
    if bias is not None:
        acc += tl.load(bias + expert * N + column, column < N, 0.0).to(tl.float32)
    if weights is not None:
        acc *= tl.load(weights + pair, valid, 0.0)
    tl.store(out + pair * N + column, acc, valid & (column < N))
