"""Matmuls on FP8 tensor cores, for `--fp8-activations`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.kv_cache import fp8_codes
from shardline_shard.ops.cuda.kernels.launch import await_inputs, launch
from shardline_shard.ops.cuda.kernels.matmul import Tiling, rows_of_program, tiled_grid
from shardline_shard.ops.cuda.packing import Fp8Matrix


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Gives FP8 [rows, width], and a float32 scale for each row."""
    rows, width = x.shape
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    scales = x.new_empty((rows, 1), dtype=torch.float32)
    block = triton.next_power_of_2(width)
    launch(
        _quantize_rows, (rows,), x, codes, scales, WIDTH=width, BLOCK=block,
        num_warps=min(32, max(4, block // 512)),
    )  # fmt: skip
    return codes.view(torch.float8_e4m3fn), scales


def matmul(
    x: Tensor, weight: Fp8Matrix, bias: Tensor | None, dtype: torch.dtype, tiling: Tiling
) -> Tensor:
    (rows, depth), outputs = x.shape, weight.shape[0]
    out = x.new_empty((rows, outputs), dtype=dtype)
    launch(
        _fp8_matmul, tiled_grid(rows, outputs, tiling, 1), *quantize_rows(x), weight.codes,
        weight.scales, bias, out, rows, outputs, depth,
        GROUP=weight.group if len(weight.scales) > 1 else 0, BLOCK_M=tiling.rows,
        BLOCK_N=tiling.outputs, BLOCK_K=tiling.inputs, num_warps=tiling.warps,
        num_stages=tiling.stages,
    )  # fmt: skip
    return out


@triton.jit
def _quantize_rows(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    # The sum adds 0, or NaN if an input is not finite, so that quantizing does not hide it.
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-30) / 448 + tl.sum(values * 0.0)
    tl.store(scales + row, scale)
    rounded = fp8_codes(values * (1 / scale), 3).to(tl.uint8)
    tl.store(codes + row * WIDTH + column, rounded, column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _fp8_matmul(
    x: tl.tensor, row_scales: tl.tensor, codes: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    out: tl.tensor, rows: tl.tensor, N: tl.tensor, K: tl.tensor, GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Each dot is added up in float32, as Hopper's FP8 tensor cores keep fewer bits."""
    await_inputs(PDL)
    m = rows_of_program(tl.program_id(2), BLOCK_M)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for first_k in range(0, K, BLOCK_K):
        k = first_k + tl.arange(0, BLOCK_K)
        inputs = tl.load(x + m * K + k[:, None], (m < rows) & (k < K)[:, None], 0.0)
        weights = tl.load(codes + n.to(tl.int64) * K + k[None, :], (n < N) & (k < K)[None, :], 0.0)
        group = first_k // GROUP if GROUP else 0
        acc += tl.dot(weights, inputs) * tl.load(scales + group * N + n, n < N, 0.0)
    acc *= tl.load(row_scales + m, m < rows, 0.0)
    if bias is not None:
        acc += tl.load(bias + n, n < N, 0.0).to(tl.float32)
    tl.store(out + m * N + n, acc, (m < rows) & (n < N))
