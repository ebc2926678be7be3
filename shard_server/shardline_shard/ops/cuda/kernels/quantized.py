"""Matmuls with 4-bit and 8-bit weights, in the layout of `packing.Packed`.

With few rows the matmul is bound by memory. One kernel then dequantizes in registers and
multiplies, with the inputs split over programs (split-K) until the GPU is full. With many rows it
is bound by arithmetic, and it is fastest to dequantize once and call cuBLAS.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.kv_cache import from_minifloat
from shardline_shard.ops.cuda.kernels.launch import launch
from shardline_shard.ops.cuda.packing import FRAGMENT, Packed, StackedExperts

FUSED_ROWS = 64  # max rows for the kernel that dequantizes in registers
_BLOCK_N = 128
_FRAGMENT = tl.constexpr(FRAGMENT)


def layout_constants(weight: Packed | StackedExperts) -> dict[str, Any]:
    """N is the outputs, K the packed columns, and STRIDE the outputs with their padding."""
    return {
        "N": weight.shape[0],
        "K": weight.depth,
        "STRIDE": weight.words.shape[-2],
        "BITS": weight.bits,
        "GROUP": weight.group,
        "RUN": math.gcd(weight.group, 32 // weight.bits * FRAGMENT),
        "ZERO_STEP": weight.zero_step,
        "FLOATS": weight.floats,
    }


def linear(x: Tensor, weight: Packed, bias: Tensor | None, num_sms: int) -> Tensor:
    x, rows, outputs = weight.gather_inputs(x), len(x), weight.shape[0]
    tensors = (weight.words, weight.scales, weight.zeros, weight.unit)
    layout = layout_constants(weight) | {"BLOCK_N": _BLOCK_N}
    n_tiles, k_tiles = triton.cdiv(outputs, _BLOCK_N), len(weight.words)
    if rows > FUSED_ROWS:
        dense = x.new_empty(outputs, weight.depth)
        launch(_dequantize, (n_tiles, k_tiles), dense, *tensors, **layout)
        return torch.nn.functional.linear(x, dense, bias)

    # More rows get fewer splits, or the partial sums would take more bandwidth than the weights.
    block_m = max(16, triton.next_power_of_2(rows))
    per_split = triton.cdiv(k_tiles, max(1, min(256 // block_m, 4 * num_sms // n_tiles)))
    splits = triton.cdiv(k_tiles, per_split)
    out = x.new_empty(rows, outputs)
    partials = out if splits == 1 else x.new_empty(splits, rows, outputs, dtype=torch.float32)
    launch(
        _matmul, (n_tiles, splits), x, *tensors, bias if splits == 1 else None, partials, rows,
        BLOCK_M=block_m, K_TILES=per_split, num_stages=4 if rows <= 16 else 3, **layout,
    )  # fmt: skip
    if splits > 1:
        # Atomic adds would save this launch, but their order varies from run to run.
        grid = (rows, triton.cdiv(outputs, 512))
        launch(_sum_partials, grid, partials, bias, out, N=outputs, SPLITS=splits, BLOCK=512)
    return out


@triton.jit
def load_words(
    words: tl.tensor, k_tile: tl.tensor, n: tl.tensor,
    K: tl.constexpr, STRIDE: tl.constexpr, BITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    at = (k_tile.to(tl.int64) * STRIDE + n)[:, None] * _FRAGMENT + tl.arange(0, _FRAGMENT)[None, :]
    k_tiles = tl.cdiv(K, 32 // BITS * _FRAGMENT)
    return tl.load(words + at, (n < tl.where(k_tile < k_tiles, STRIDE, 0))[:, None], 0)


@triton.jit
def dequantize_fragment(
    packed: tl.tensor, scales: tl.tensor, zeros: tl.tensor, unit: tl.tensor, k_tile: tl.tensor,
    n: tl.tensor, FIELD: tl.constexpr, K: tl.constexpr, STRIDE: tl.constexpr, BITS: tl.constexpr,
    GROUP: tl.constexpr, RUN: tl.constexpr, ZERO_STEP: tl.constexpr, FLOATS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Gives bit field FIELD as float32 [outputs, _FRAGMENT], with zeros outside the matrix."""
    # RUN consecutive inputs share a group. Rounding k down to a multiple of RUN lets the compiler
    # load their scale once.
    k = k_tile * (32 // BITS * _FRAGMENT) + FIELD * _FRAGMENT // RUN * RUN
    at, inside = (k // GROUP).to(tl.int64) * STRIDE + n, n < tl.where(k < K, STRIDE, 0)
    scale = tl.load(scales + at, inside, 0.0).to(tl.float32) * unit
    codes = packed >> FIELD * BITS & (1 << BITS) - 1
    if FLOATS:
        return from_minifloat(codes, BITS, 1 if BITS == 4 else 3) * scale[:, None]
    else:
        zero = tl.load(zeros + at, inside, 0).to(tl.float32)
        if ZERO_STEP == 0:
            offset = zero * unit - scale * (1 << BITS)
        else:
            offset = -scale * (zero * ZERO_STEP + (1 << BITS))
        # Placed in the top bits of a float32 mantissa, a code reads as 2^BITS + code. That avoids a
        # slow int-to-float conversion, and `offset` takes the 2^BITS out again.
        shifted = (codes << 23 - BITS | 127 + BITS << 23).to(tl.float32, bitcast=True)
        return shifted * scale[:, None] + offset[:, None]


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor, words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, unit: tl.tensor,
    bias: tl.tensor, out: tl.tensor, rows: tl.tensor, BLOCK_M: tl.constexpr, K_TILES: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, STRIDE: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    RUN: tl.constexpr, ZERO_STEP: tl.constexpr, FLOATS: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Computes weight @ x.T, because only the left operand of a dot can stay in registers."""
    m = tl.arange(0, BLOCK_M)[None, :]
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for i in range(K_TILES):
        k_tile = tl.program_id(1) * K_TILES + i
        packed = load_words(words, k_tile, n, K, STRIDE, BITS)
        for field in tl.static_range(32 // BITS):
            k = (k_tile * (32 // BITS) + field) * _FRAGMENT + tl.arange(0, _FRAGMENT)[:, None]
            inputs = tl.load(x + m * K + k, (m < rows) & (k < K), 0.0)
            weights = dequantize_fragment(
                packed, scales, zeros, unit, k_tile, n, field,
                K, STRIDE, BITS, GROUP, RUN, ZERO_STEP, FLOATS,
            )  # fmt: skip
            acc = tl.dot(weights.to(inputs.dtype), inputs, acc)
    n = n[:, None]
    if bias is not None:
        acc += tl.load(bias + n, n < N, 0.0).to(tl.float32)
    tl.store(out + (tl.program_id(1) * rows + m) * N + n, acc, (m < rows) & (n < N))


@triton.jit
def _sum_partials(
    partials: tl.tensor, bias: tl.tensor, out: tl.tensor,
    N: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0) * N + n
    acc = tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        acc += tl.load(partials + split * tl.num_programs(0) * N + at, n < N, 0.0)
    if bias is not None:
        acc += tl.load(bias + n, n < N, 0.0).to(tl.float32)
    tl.store(out + at, acc, n < N)


@triton.jit
def _dequantize(
    out: tl.tensor, words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, unit: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, STRIDE: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    RUN: tl.constexpr, ZERO_STEP: tl.constexpr, FLOATS: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    k_tile, n = tl.program_id(1), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    packed = load_words(words, k_tile, n, K, STRIDE, BITS)
    for field in tl.static_range(32 // BITS):
        k = (k_tile * (32 // BITS) + field) * _FRAGMENT + tl.arange(0, _FRAGMENT)[None, :]
        weights = dequantize_fragment(
            packed, scales, zeros, unit, k_tile, n, field,
            K, STRIDE, BITS, GROUP, RUN, ZERO_STEP, FLOATS,
        )  # fmt: skip
        tl.store(out + n.to(tl.int64)[:, None] * K + k, weights, (n < N)[:, None] & (k < K))
