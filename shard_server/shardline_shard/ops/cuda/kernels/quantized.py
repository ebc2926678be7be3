"""4-bit and 8-bit matrix products.

Few rows are bound by memory: one kernel dequantizes in registers and multiplies, with the inputs
split over programs until the GPU is full. Many rows are bound by arithmetic, where nothing beats
dequantizing once and calling cuBLAS.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.kv_cache import from_minifloat
from shardline_shard.ops.cuda.kernels.launch import launch
from shardline_shard.ops.cuda.packing import SLICE, Packed, Stack

FUSED_ROWS = 64
_BLOCK_N = 128
_SLICE = tl.constexpr(SLICE)


def layout_of(weight: Packed | Stack) -> dict[str, Any]:
    return {
        "N": weight.shape[0],
        "K": weight.depth,
        "STRIDE": weight.words.shape[-2],
        "BITS": weight.bits,
        "GROUP": weight.group,
        "RUN": math.gcd(weight.group, 32 // weight.bits * SLICE),
        "ZERO_STEP": weight.zero_step,
        "FLOATS": weight.floats,
    }


def linear(x: Tensor, weight: Packed, bias: Tensor | None, processors: int) -> Tensor:
    x, rows, outputs = weight.arrange(x), len(x), weight.shape[0]
    tensors = (weight.words, weight.scales, weight.zeros, weight.unit)
    layout = layout_of(weight) | {"BLOCK_N": _BLOCK_N}
    across, steps = triton.cdiv(outputs, _BLOCK_N), len(weight.words)
    if rows > FUSED_ROWS:
        dense = x.new_empty(outputs, weight.depth)
        launch(_dequantize, (across, steps), dense, *tensors, **layout)
        return torch.nn.functional.linear(x, dense, bias)

    # Fewer splits for more rows, or the parts would outweigh the weights.
    height = max(16, triton.next_power_of_2(rows))
    each = triton.cdiv(steps, max(1, min(256 // height, 4 * processors // across)))
    splits = triton.cdiv(steps, each)
    out = x.new_empty(rows, outputs)
    parts = out if splits == 1 else x.new_empty(splits, rows, outputs, dtype=torch.float32)
    launch(
        _multiply, (across, splits), x, *tensors, bias if splits == 1 else None, parts, rows,
        BLOCK_M=height, STEPS=each, num_stages=4 if rows <= 16 else 3, **layout,
    )  # fmt: skip
    if splits > 1:
        # Not atomics, which would sum in another order each time.
        grid = (rows, triton.cdiv(outputs, 512))
        launch(_sum_parts, grid, parts, bias, out, N=outputs, SPLITS=splits, BLOCK=512)
    return out


@triton.jit
def _words(words: tl.tensor, step: tl.tensor, n: tl.tensor, K: tl.constexpr, STRIDE: tl.constexpr,
           BITS: tl.constexpr) -> tl.tensor:  # fmt: skip
    at = (step.to(tl.int64) * STRIDE + n)[:, None] * _SLICE + tl.arange(0, _SLICE)[None, :]
    steps = tl.cdiv(K, 32 // BITS * _SLICE)
    return tl.load(words + at, (n < tl.where(step < steps, STRIDE, 0))[:, None], 0)


@triton.jit
def _slice(
    packed: tl.tensor, scales: tl.tensor, zeros: tl.tensor, unit: tl.tensor, step: tl.tensor,
    n: tl.tensor, FIELD: tl.constexpr, K: tl.constexpr, STRIDE: tl.constexpr, BITS: tl.constexpr,
    GROUP: tl.constexpr, RUN: tl.constexpr, ZERO_STEP: tl.constexpr, FLOATS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Weights as float32 [outputs, _SLICE]; zero past the edges."""
    # RUN inputs in a row share a group. Rounding to that lets the compiler merge their loads.
    k = step * (32 // BITS * _SLICE) + FIELD * _SLICE // RUN * RUN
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
        # As the top of a mantissa a code reads 2^BITS + code, which spares a slow conversion.
        shifted = (codes << 23 - BITS | 127 + BITS << 23).to(tl.float32, bitcast=True)
        return shifted * scale[:, None] + offset[:, None]


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor, words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, unit: tl.tensor,
    bias: tl.tensor, out: tl.tensor, rows: tl.tensor, BLOCK_M: tl.constexpr, STEPS: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, STRIDE: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    RUN: tl.constexpr, ZERO_STEP: tl.constexpr, FLOATS: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """The transposed product, as the left operand is the one that may stay in registers."""
    m = tl.arange(0, BLOCK_M)[None, :]
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for i in range(STEPS):
        step = tl.program_id(1) * STEPS + i
        packed = _words(words, step, n, K, STRIDE, BITS)
        for field in tl.static_range(32 // BITS):
            k = (step * (32 // BITS) + field) * _SLICE + tl.arange(0, _SLICE)[:, None]
            inputs = tl.load(x + m * K + k, (m < rows) & (k < K), 0.0)
            weights = _slice(
                packed, scales, zeros, unit, step, n, field,
                K, STRIDE, BITS, GROUP, RUN, ZERO_STEP, FLOATS,
            )  # fmt: skip
            total = tl.dot(weights.to(inputs.dtype), inputs, total)
    n = n[:, None]
    if bias is not None:
        total += tl.load(bias + n, n < N, 0.0).to(tl.float32)
    tl.store(out + (tl.program_id(1) * rows + m) * N + n, total, (m < rows) & (n < N))


@triton.jit
def _sum_parts(
    parts: tl.tensor, bias: tl.tensor, out: tl.tensor,
    N: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0) * N + n
    total = tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + split * tl.num_programs(0) * N + at, n < N, 0.0)
    if bias is not None:
        total += tl.load(bias + n, n < N, 0.0).to(tl.float32)
    tl.store(out + at, total, n < N)


@triton.jit
def _dequantize(
    out: tl.tensor, words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, unit: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, STRIDE: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    RUN: tl.constexpr, ZERO_STEP: tl.constexpr, FLOATS: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    step, n = tl.program_id(1), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    packed = _words(words, step, n, K, STRIDE, BITS)
    for field in tl.static_range(32 // BITS):
        k = (step * (32 // BITS) + field) * _SLICE + tl.arange(0, _SLICE)[None, :]
        weights = _slice(
            packed, scales, zeros, unit, step, n, field,
            K, STRIDE, BITS, GROUP, RUN, ZERO_STEP, FLOATS,
        )  # fmt: skip
        tl.store(out + n.to(tl.int64)[:, None] * K + k, weights, (n < N)[:, None] & (k < K))
