"""Quantizes float weights while loading."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_shard.ops.interface import Ops
from shardline_shard.weights.rotated import RotatedWeight
from shardline_shard.weights.super_blocks import FORMATS, SUPER_BLOCK
from shardline_shard.weights.types import QuantizedWeight

_GROUP_SIZE = 64
_SAMPLED_ROWS = 256  # of each part, for the size of its columns
_WEIGHTS_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 25}  # bounds the float32 copy


def quantize_rotated(ops: Ops[Any], parts: Sequence[Tensor], input_rms: Tensor) -> RotatedWeight:
    """`parts` share their inputs, and `input_rms` is how large each input usually is."""
    # As in SmoothQuant, a large input hands half of its size over to its weights.
    sampled = torch.cat([part[:: -(-len(part) // _SAMPLED_ROWS)] for part in parts])
    input_rms, weight_rms = _floored(input_rms), _floored(root_mean_square(sampled))
    smoothing = (input_rms / weight_rms).sqrt()
    smoothing *= (input_rms / smoothing).mean()  # the inputs then suit float16
    # So coarse a rounding hides the order in which torch happened to sum.
    smoothing = smoothing.bfloat16().float()

    on_device = smoothing.to(ops.device)
    results = [
        [x.cpu() for x in ops.quantize_rows(_as_floats(rows, ops.device), on_device)]
        for part in parts
        for rows in part.split(_rows_at_once(part, ops.device))
    ]
    codes, sub_scales, scales = map(torch.cat, zip(*results, strict=True))
    return RotatedWeight(codes, sub_scales, scales, 1 / smoothing)


def root_mean_square(x: Tensor) -> Tensor:
    """float64 [columns]."""
    return x.double().square_().mean(0).sqrt().cpu()


def quantize_groups(weight: Tensor, device: torch.device, threads: int = 1) -> QuantizedWeight:
    """To 8 bits, in groups that span their least and their greatest weight."""

    def quantize(rows: Tensor) -> list[Tensor]:
        groups = rows.unflatten(1, (-1, _GROUP_SIZE))
        low, high = groups.amin(2, True).clamp(max=0), groups.amax(2, True).clamp(min=0)
        scale = ((high - low) / 255).clamp(2**-24, 65504).half().float()
        zero = (-low / scale).round().clamp(max=255)
        return [groups.div_(scale).add_(zero).round_().clamp_(0, 255).byte(), scale, zero.byte()]

    codes, scales, zeros = _by_rows(quantize, weight, _GROUP_SIZE, device, threads)
    inputs = weight.shape[1]
    return QuantizedWeight(codes[:, :inputs], scales, zeros, torch.arange(inputs) // _GROUP_SIZE, 8)


def quantize_q6_k(weight: Tensor, device: torch.device, threads: int = 1) -> QuantizedWeight:
    """To GGUF's 6-bit K-quant (weights/super_blocks.py)."""
    sub_block = FORMATS[6].sub_block

    def quantize(rows: Tensor) -> list[Tensor]:
        blocks = rows.view(len(rows), -1, SUPER_BLOCK // sub_block, sub_block)
        low, high = blocks.amin(3, True), blocks.amax(3, True)
        # The sign puts the largest weight on the side that has 32 codes, not 31.
        steps = high.where(high > -low, low) / -32
        scale = (steps.abs().amax(2, True) / 127).clamp(2**-24, 65504).half()
        steps = (steps / scale).round_().clamp_(-128, 127) * scale
        codes = blocks.div_(steps).nan_to_num_(0).round_().clamp_(-32, 31).add_(32)
        return [codes.byte(), steps, scale]

    codes, steps, scales = _by_rows(quantize, weight, SUPER_BLOCK, device, threads)
    inputs, zeros = weight.shape[1], torch.full_like(steps, 32, dtype=torch.uint8)
    return QuantizedWeight(
        codes[:, :inputs], steps, zeros, torch.arange(inputs) // sub_block, 8,
        used_bits=6, super_scales=scales[..., None],
    )  # fmt: skip


def _by_rows(
    quantize: Callable[[Tensor], list[Tensor]],
    weight: Tensor,
    block: int,
    device: torch.device,
    threads: int,
) -> list[Tensor]:
    """Calls `quantize` on float32 copies of a few rows, padded to whole blocks, and joins them."""

    def of_rows(rows: slice) -> list[Tensor]:
        padded = pad(_as_floats(weight[rows], device), (0, -weight.shape[1] % block))
        return [x.flatten(1) for x in quantize(padded)]

    def fill(first: int) -> None:
        rows = slice(first, first + step)
        for whole, part in zip(results, of_rows(rows), strict=True):
            whole[rows] = part

    step = _rows_at_once(weight, device)
    results = [torch.empty(len(weight), x.shape[1], dtype=x.dtype) for x in of_rows(slice(1))]
    firsts = range(0, len(weight), step)
    with ThreadPoolExecutor(threads) as pool:  # beside the CPU kernels, torch has only one thread
        list(pool.map(fill, firsts) if device.type == "cpu" else map(fill, firsts))
    return results


def _rows_at_once(weight: Tensor, device: torch.device) -> int:
    return max(1, _WEIGHTS_AT_ONCE[device.type] // weight.shape[1])


def _as_floats(rows: Tensor, device: torch.device) -> Tensor:
    return rows.to(device, torch.float32, copy=True).contiguous()


def _floored(rms: Tensor) -> Tensor:
    """An input that the calibration text left idle may still matter to another text."""
    rms = rms.double().nan_to_num(0, 0)
    typical = rms[rms > 0].median().nan_to_num(1)
    return rms.clamp(min=typical / 10)
