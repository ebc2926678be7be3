"""Quantizes float weights while loading."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_shard.ops.interface import Ops
from shardline_shard.weights.rotated import RotatedWeight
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
    (outputs, inputs), step = weight.shape, _rows_at_once(weight, device)
    count = -(-inputs // _GROUP_SIZE)
    codes = torch.empty(outputs, count, _GROUP_SIZE, dtype=torch.uint8)
    scales, zeros = torch.empty(outputs, count, 1), torch.empty(outputs, count, 1)

    def quantize_from(first: int) -> None:
        at = slice(first, first + step)
        groups = pad(_as_floats(weight[at], device), (0, -inputs % _GROUP_SIZE))
        groups = groups.unflatten(1, (count, -1))
        low, high = groups.amin(2, True).clamp(max=0), groups.amax(2, True).clamp(min=0)
        scale = ((high - low) / 255).clamp(2**-24, 65504).half().float()
        zero = (-low / scale).round().clamp(max=255)
        codes[at] = groups.div_(scale).add_(zero).round_().clamp_(0, 255).byte()
        scales[at], zeros[at] = scale, zero

    firsts = range(0, outputs, step)
    with ThreadPoolExecutor(threads) as pool:  # beside the CPU kernels, torch has only one thread
        list(
            pool.map(quantize_from, firsts) if device.type == "cpu" else map(quantize_from, firsts)
        )
    return QuantizedWeight(
        codes.flatten(1)[:, :inputs], scales[..., 0], zeros[..., 0].byte(),
        torch.arange(inputs) // _GROUP_SIZE, 8,
    )  # fmt: skip


def _rows_at_once(weight: Tensor, device: torch.device) -> int:
    return max(1, _WEIGHTS_AT_ONCE[device.type] // weight.shape[1])


def _as_floats(rows: Tensor, device: torch.device) -> Tensor:
    return rows.to(device, torch.float32, copy=True).contiguous()


def _floored(rms: Tensor) -> Tensor:
    """An input that the calibration text left idle may still matter to another text."""
    rms = rms.double().nan_to_num(0, 0)
    typical = rms[rms > 0].median().nan_to_num(1)
    return rms.clamp(min=typical / 10)
