"""Rounds rows of weights to the codes of a RotatedWeight. csrc/kernels/quantize_weights.h does the
same on the `cpu` back end."""

import torch
from torch import Tensor

from shardline_shard.weights.rotated import SUB_BLOCK, rotate

# The codes that a block's largest weight is tried at. From 8.5 on, it is clipped.
_PEAKS = [6.8 + 0.15 * trial for trial in range(20)]


def quantize_rows(weights: Tensor, smoothing: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Implements `Ops.quantize_rows`."""
    x = rotate(weights * smoothing)
    largest = x.abs().amax(1).clamp(min=1e-30)
    # No row of int8 activations can then overflow an int32 sum.
    max_sub_scale = min(127, (2**31 - 1) // (8 * 127 * x.shape[1]))
    scales = largest / (_PEAKS[0] * max_sub_scale)
    blocks = (x / scales[:, None]).unflatten(1, (-1, SUB_BLOCK))
    # A sub-scale's sign puts the largest weight on the side that has 8 codes, not 7.
    high, low = blocks.amax(2, keepdim=True), blocks.amin(2, keepdim=True)
    extreme = high.where(high > -low, low)

    def codes_for(sub_scale: Tensor) -> Tensor:
        return torch.round(blocks / sub_scale.where(sub_scale != 0, 1)).clamp(-8, 7)

    best, least_error = torch.zeros_like(extreme), torch.full_like(extreme, torch.inf)
    for peak in _PEAKS:
        sub_scale = (-extreme / peak).round()
        error = (codes_for(sub_scale) * sub_scale - blocks).square().sum(2, keepdim=True)
        best, least_error = sub_scale.where(error < least_error, best), least_error.minimum(error)
    low_nibbles, high_nibbles = (codes_for(best) + 8).byte().view(len(x), -1, 2, 4).unbind(2)
    return (low_nibbles | high_nibbles << 4).flatten(1), best[..., 0].char(), scales
