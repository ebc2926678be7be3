"""One matmul for 16-bit, 8-bit and 4-bit weights, which it dequantizes in registers.

With few rows it is bound by memory, and the inputs may be split over programs (split-K) to fill
the GPU. A second kernel then adds the partial sums, in a fixed order.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.launch import await_inputs, launch
from shardline_shard.ops.cuda.kernels.weights import FLOAT_FORMAT, format_constants, load_weights
from shardline_shard.ops.cuda.packing import Packed

_BAND = 8  # row tiles that run side by side, so that they and their weights stay in the L2 cache


class Tiling(NamedTuple):
    """What one program computes: rows and outputs, with `inputs` in each turn of its loop."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int  # of the software pipeline that loads ahead
    splits: int = 1


def matmul(
    x: Tensor, weight: Tensor | Packed, bias: Tensor | None, dtype: torch.dtype, tiling: Tiling
) -> Tensor:
    """Gives x @ weight.T + bias in `dtype`."""
    if isinstance(weight, Packed):
        x, constants = weight.gather_inputs(x), format_constants(weight, tiling.inputs)
        tensors: tuple[Any, ...] = weight.words, weight.scales, weight.unit
    else:
        tensors, constants = (weight, None, 1.0), FLOAT_FORMAT
    (rows, depth), outputs = x.shape, weight.shape[0]
    span = triton.cdiv(depth, tiling.splits * tiling.inputs) * tiling.inputs
    splits = triton.cdiv(depth, span)
    out = x.new_empty((splits, rows, outputs), dtype=dtype if splits == 1 else torch.float32)
    grid = tiled_grid(rows, outputs, tiling, splits)
    launch(
        _matmul, grid, x, *tensors, bias if splits == 1 else None, out, rows, outputs, depth, span,
        BLOCK_M=tiling.rows, BLOCK_N=tiling.outputs, BLOCK_K=tiling.inputs, **constants,
        EVEN_K=depth % tiling.inputs == 0,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out[0] if splits == 1 else sum_partials(out, bias, dtype)


def tiled_grid(rows: int, outputs: int, tiling: Tiling, splits: int) -> tuple[int, int, int]:
    """Row tiles of a band, output tiles, and bands times splits."""
    row_tiles = triton.cdiv(rows, tiling.rows)
    band = min(_BAND, row_tiles)
    return band, triton.cdiv(outputs, tiling.outputs), triton.cdiv(row_tiles, band) * splits


def sum_partials(partials: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Sums [terms, rows, outputs] in order. Atomic adds would need no launch, but have no order."""
    terms, rows, outputs = partials.shape
    out = partials.new_empty((rows, outputs), dtype=dtype)
    launch(
        _sum_partials, (rows, triton.cdiv(outputs, 512)), partials, bias, out, outputs,
        partials.stride(0), partials.stride(1), TERMS=terms, BLOCK=512,
    )  # fmt: skip
    return out


def dequantize(weight: Packed) -> Tensor:
    """Gives [outputs, depth], with the columns in their packed order."""
    outputs, depth = weight.shape[0], weight.depth
    out = weight.words.new_empty((outputs, depth), dtype=weight.dtype)
    launch(
        _dequantize, (triton.cdiv(outputs, 32), triton.cdiv(depth, 256)), out, weight.words,
        weight.scales, weight.unit, outputs, depth,
        BLOCK_N=32, BLOCK_K=256, **format_constants(weight, 256),
    )  # fmt: skip
    return out


@triton.jit
def rows_of_program(band: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    first = (band * tl.num_programs(0) + tl.program_id(0)) * BLOCK_M
    return (first + tl.arange(0, BLOCK_M)).to(tl.int64)[None, :]


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor, words: tl.tensor, scales: tl.tensor, unit: tl.tensor, bias: tl.tensor,
    out: tl.tensor, rows: tl.tensor, N: tl.tensor, K: tl.tensor, span: tl.tensor,
    BITS: tl.constexpr, CODES: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> None:  # fmt: skip
    """Computes weight @ x.T, because only the left operand of a dot can stay in registers."""
    splits = tl.cdiv(K, span)
    band, split = tl.program_id(2) // splits, tl.program_id(2) % splits
    m = rows_of_program(band, BLOCK_M)
    valid = m < rows
    first_n = tl.program_id(1) * BLOCK_N
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    await_inputs(PDL)
    for first_k in range(split * span, tl.minimum(K, (split + 1) * span), BLOCK_K):
        first_k = tl.multiple_of(first_k, BLOCK_K)
        k = first_k + tl.arange(0, BLOCK_K)[:, None]
        inputs = tl.load(x + m * K + k, valid if EVEN_K else valid & (k < K), 0.0)
        weights = load_weights(
            words, scales, first_n, first_k, N, K, inputs.dtype, BITS, CODES, GROUP, RUN,
            BLOCK_N, BLOCK_K, EVEN_K,
        )  # fmt: skip
        acc = tl.dot(weights, inputs, acc)
    column = first_n + tl.arange(0, BLOCK_N)[:, None]
    acc *= unit
    if bias is not None:
        acc += tl.load(bias + column, column < N, 0.0).to(tl.float32)
    tl.store(out + (split * rows + m) * N + column, acc, valid & (column < N))


@triton.jit
def _sum_partials(
    partials: tl.tensor, bias: tl.tensor, out: tl.tensor, N: tl.tensor, term_stride: tl.tensor,
    row_stride: tl.tensor, TERMS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros([BLOCK], tl.float32)
    await_inputs(PDL)
    for term in tl.static_range(TERMS):
        acc += tl.load(partials + term * term_stride + row * row_stride + n, n < N, 0.0)
    if bias is not None:
        acc += tl.load(bias + n, n < N, 0.0).to(tl.float32)
    tl.store(out + row * N + n, acc, n < N)


@triton.jit
def _dequantize(
    out: tl.tensor, words: tl.tensor, scales: tl.tensor, unit: tl.tensor, N: tl.tensor,
    K: tl.tensor, BITS: tl.constexpr, CODES: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    first_n, first_k = tl.program_id(0) * BLOCK_N, tl.program_id(1) * BLOCK_K
    weights = load_weights(
        words, scales, first_n, first_k, N, K, out.dtype.element_ty, BITS, CODES, GROUP, RUN,
        BLOCK_N, BLOCK_K, False,
    )  # fmt: skip
    n, k = first_n + tl.arange(0, BLOCK_N)[:, None], first_k + tl.arange(0, BLOCK_K)[None, :]
    tl.store(out + n.to(tl.int64) * K + k, weights.to(tl.float32) * unit, (n < N) & (k < K))
