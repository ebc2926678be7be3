"""The ways to run a matmul on a GPU, among which `tuner.py` chooses."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline_shard.ops.cuda.kernels import fp8, matmul
from shardline_shard.ops.cuda.kernels.matmul import Tiling
from shardline_shard.ops.cuda.packing import CudaWeight, Fp8Matrix, Packed

# Takes x, a weight, its bias and the result's type.
Matmul: TypeAlias = Callable[[Tensor, Any, Tensor | None, torch.dtype], Tensor]

# By the height of a tile: outputs, inputs, warps and stages. The first of each list fits the 99 KiB
# of shared memory that the smallest cards have.
_FLOAT_TILINGS = {
    16: [(64, 128, 4, 4), (32, 256, 2, 4)],
    32: [(64, 128, 4, 4)],
    64: [(64, 128, 4, 3)],
    128: [(128, 64, 8, 3), (256, 64, 8, 4), (64, 64, 4, 4)],
}
_PACKED_TILINGS = {
    8: [(64, 256, 4, 4), (128, 256, 4, 3), (32, 256, 2, 4)],
    16: [(64, 256, 4, 4), (128, 256, 4, 3), (32, 256, 2, 4)],
    32: [(64, 256, 4, 3), (128, 128, 4, 4)],
    64: [(128, 128, 4, 3), (64, 128, 4, 4)],
    128: [(128, 64, 8, 3), (256, 128, 8, 3), (64, 128, 4, 3)],
    256: [(128, 64, 8, 2), (128, 128, 8, 3)],
}
_FP8_TILINGS = {
    16: [(64, 128, 4, 5)],
    64: [(64, 128, 4, 4)],
    128: [(128, 128, 8, 3)],
}
_SPLITS = (1, 2, 3, 4, 6, 8, 16)


def candidates(
    weight: CudaWeight, rows: int, dtype: torch.dtype, num_sms: int, deterministic: bool
) -> dict[str, Matmul]:
    """Each way to multiply up to `rows` rows, by name. The first is used if none is timed.

    With `deterministic`, only those that sum each output from its first input to its last.
    """
    if isinstance(weight, Fp8Matrix):
        ours = {_name(t): partial(fp8.matmul, tiling=t) for t in _tilings(_FP8_TILINGS, rows)}
        by_rows = len(weight.scales) == 1 and weight.shape[0] % 16 == 0
        usable = by_rows and dtype == torch.bfloat16 and not deterministic
        return {**ours, "scaled_mm": _scaled_mm} if usable else {**ours}

    (outputs, inputs), is_packed = weight.shape, isinstance(weight, Packed)
    found: dict[str, Matmul] = {}
    if not deterministic and dtype != torch.float32:
        if not is_packed:
            found["cublas"] = _cublas
        elif rows > 128:
            found["dequantize, cublas"] = _dequantize_and_cublas
    for tiling in _tilings(_PACKED_TILINGS if is_packed else _FLOAT_TILINGS, rows):
        programs = -(-rows // tiling.rows) * -(-outputs // tiling.outputs)
        for splits in _SPLITS[: 1 if deterministic else None]:
            if splits == 1 or (
                programs * splits <= 4 * num_sms and splits * tiling.inputs <= inputs
            ):
                split = tiling._replace(splits=splits)
                found[_name(split)] = partial(matmul.matmul, tiling=split)
    return found


def _tilings(table: dict[int, list[tuple[int, int, int, int]]], rows: int) -> list[Tiling]:
    """Those of the lowest height that holds the rows; for many rows, the lower ones too."""
    fitting = next((height for height in table if height >= rows), max(table))
    heights = [height for height in table if min(fitting, 64) <= height <= fitting]
    return [Tiling(height, *rest) for height in reversed(heights) for rest in table[height]]


def _name(t: Tiling) -> str:
    tile = f"{t.rows}x{t.outputs}x{t.inputs}"
    return f"triton {tile} warps={t.warps} stages={t.stages} splits={t.splits}"


def _cublas(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return F.linear(x, weight, bias)


def _dequantize_and_cublas(
    x: Tensor, weight: Packed, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return F.linear(weight.gather_inputs(x), matmul.dequantize(weight), bias)


def _scaled_mm(x: Tensor, weight: Fp8Matrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    codes, scales = fp8.quantize_rows(x)
    return torch._scaled_mm(codes, weight.codes.T, scales, weight.scales, bias, out_dtype=dtype)


def in_plain_torch(
    x: Tensor, weight: CudaWeight, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The reference for the others, in float32. It takes a slice at a time, to bound its memory."""
    x = x.float()
    if isinstance(weight, Fp8Matrix):
        scales = x.abs().amax(1, keepdim=True).clamp(min=1e-30) / 448
        x = (x / scales).to(torch.float8_e4m3fn).float() * scales
    slices = torch.arange(weight.shape[0], device=x.device).split(2048)
    parts = (weight[at].float() if isinstance(weight, Tensor) else weight.rows(at) for at in slices)
    y = torch.cat([x @ part.T for part in parts], dim=1)
    return (y if bias is None else y + bias).to(dtype)
