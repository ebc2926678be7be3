"""Finds each group's scale and zero point, by a search over where to clip its range."""

from itertools import product

import torch
from torch import Tensor

_MOVES = (-0.3, 0.0, 0.3, 0.6, 1.0)  # of each end of the range, inwards, in steps of the grid


def quantize_groups(
    x: Tensor, importance: Tensor, bits: int, zero_step: float
) -> tuple[Tensor, Tensor, Tensor]:
    top = 2**bits - 1
    cost = importance.repeat(len(x) // len(importance), 1)

    def total(terms: Tensor) -> Tensor:
        return (cost * terms).sum(-1, keepdim=True)

    def codes(scale: Tensor, shift: Tensor) -> Tensor:
        return (x / scale + shift).clamp(0, top).round()

    # A fit is a stack of scale, offset or zero point, and error.
    def refit(scale: Tensor, offset: Tensor) -> Tensor:
        q = codes(scale, -offset / scale)
        w, wq, wx, wqx = cost.sum(-1, keepdim=True), total(q), total(x), total(q * x)
        slope = (w * wqx - wq * wx) / (w * total(q * q) - wq * wq)
        base = (wx - slope * wq) / w
        error = total(x * x) - slope * wqx - base * wx
        return torch.stack([slope, base, error.where((slope > 0) & slope.isfinite(), torch.inf)])

    def stored(scale: Tensor, offset: Tensor) -> Tensor:
        scale = scale.clamp(2**-24, 65504).half().float()
        zero = (-offset / (scale * zero_step)).clamp(0, 255).round()
        miss = (codes(scale, zero * zero_step) - zero * zero_step) * scale - x
        return torch.stack([scale, zero, total(miss * miss)])

    def better(old: Tensor, new: Tensor) -> Tensor:
        return torch.where(new[2] < old[2], new, old)

    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    step = (high - low) / top
    result = stored(step, low)
    if bits < 8:
        best = torch.stack([step, low, torch.full_like(step, torch.inf)])
        for below, above in product(_MOVES, _MOVES):
            best = better(best, refit(step * ((top - below - above) / top), low + step * below))
        for _ in range(2):
            best = better(best, refit(best[0], best[1]))
        result = better(result, stored(best[0], best[1]))
    scale, zero, _ = result
    return codes(scale, zero * zero_step).byte(), scale[:, 0], zero[:, 0].byte()
