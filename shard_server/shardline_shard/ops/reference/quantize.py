"""Finds each group's scale and zero point, by a search over where to clip its range."""

import itertools

import torch
from torch import Tensor

# How far to try moving each end of the range inwards, in quantization steps.
_CLIP_STEPS = (-0.3, 0.0, 0.3, 0.6, 1.0)


def quantize_groups(
    x: Tensor, importance: Tensor, bits: int, zero_step: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Implements `Ops.quantize_groups`, minimizing the squared error times `importance`."""
    max_code = 2**bits - 1
    cost = importance.repeat(len(x) // len(importance), 1)

    def weighted_sum(values: Tensor) -> Tensor:
        return (cost * values).sum(-1, keepdim=True)

    def codes(scale: Tensor, shift: Tensor) -> Tensor:
        return (x / scale + shift).clamp(0, max_code).round()

    # A candidate is a stack of three: the scale, the offset or zero point, and the error.
    def refit(scale: Tensor, offset: Tensor) -> Tensor:
        """Keeps the codes that this grid gives, and fits scale and offset by least squares."""
        q = codes(scale, -offset / scale)
        w, wq, wx, wqx = (
            cost.sum(-1, keepdim=True),
            weighted_sum(q),
            weighted_sum(x),
            weighted_sum(q * x),
        )
        slope = (w * wqx - wq * wx) / (w * weighted_sum(q * q) - wq * wq)
        base = (wx - slope * wq) / w
        error = weighted_sum(x * x) - slope * wqx - base * wx
        return torch.stack([slope, base, error.where((slope > 0) & slope.isfinite(), torch.inf)])

    def as_stored(scale: Tensor, offset: Tensor) -> Tensor:
        """Rounds a candidate to a float16 scale and an 8-bit zero point."""
        scale = scale.clamp(2**-24, 65504).half().float()
        zero = (-offset / (scale * zero_step)).clamp(0, 255).round()
        error = (codes(scale, zero * zero_step) - zero * zero_step) * scale - x
        return torch.stack([scale, zero, weighted_sum(error * error)])

    def better(old: Tensor, new: Tensor) -> Tensor:
        return torch.where(new[2] < old[2], new, old)

    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    step = (high - low) / max_code
    result = as_stored(step, low)
    if bits < 8:
        best = torch.stack([step, low, torch.full_like(step, torch.inf)])
        for below, above in itertools.product(_CLIP_STEPS, _CLIP_STEPS):
            best = better(
                best, refit(step * ((max_code - below - above) / max_code), low + step * below)
            )
        for _ in range(2):
            best = better(best, refit(best[0], best[1]))
        result = better(result, as_stored(best[0], best[1]))
    scale, zero, _ = result
    return codes(scale, zero * zero_step).byte(), scale[:, 0], zero[:, 0].byte()
