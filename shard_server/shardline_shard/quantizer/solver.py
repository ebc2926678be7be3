"""GPTQ for one matrix: each rounding error is made up for in the weights still to round."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_shard.weights.types import QuantizedWeight

_BLOCK = 64  # inputs whose errors are passed on in one matmul
_WEIGHTS_AT_ONCE = {"cpu": 1 << 16, "cuda": 1 << 25}  # in the search for scales
_CLIPS = [step / 4 for step in range(-2, 13)]  # how many quantization steps to clip off a range
_MIN_DAMPING = 0.01


@dataclass(frozen=True)
class Grid:
    """The values that a quantized weight can take."""

    bits: int
    group_size: int  # -1 is a whole row
    symmetric: bool


class Moments:
    """The statistics of the tokens that reach a matrix, from which `solve` quantizes it."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.tokens = 0
        self.hessian = weight.new_zeros(weight.shape[1], weight.shape[1])
        self.pull = torch.zeros_like(weight)  # (wanted output - float output).T @ x

    def add(self, x: Tensor, exact: Tensor, drift: Tensor | None = None) -> None:
        """The quantized model feeds the matrix `x`, where the float model feeds it `exact`.

        The wanted output is the float model's, plus `drift`, the error so far in the residual.
        """
        self.tokens += len(x)
        self.hessian.addmm_(x.T, x)
        if drift is None:
            self.pull += torch.linalg.multi_dot([self.weight, (exact - x).T, x])
        else:
            self.pull.addmm_(drift.addmm(exact - x, self.weight.T).T, x)


def solve(moments: Moments, grid: Grid) -> QuantizedWeight:
    """Act-order with static groups: the largest inputs are rounded first, but the groups stay
    consecutive, so that no reader needs a gather."""
    inputs = len(moments.hessian)
    order = moments.hessian.diagonal().argsort(descending=True, stable=True)
    back, hessian = order.argsort(), moments.hessian[order][:, order]
    # Fewer tokens give noisier statistics, and so need more damping.
    factor = _inverse_factor(hessian, _MIN_DAMPING + 2 * inputs / max(moments.tokens, 1))
    # A ridge regression, to the float weights that come closest to what is wanted.
    weight = moments.weight[:, order] + moments.pull[:, order] @ factor.T @ factor

    size = inputs if grid.group_size < 0 else grid.group_size
    groups = torch.arange(inputs, device=weight.device) // size
    scales, zeros = _search(weight[:, back], factor.diagonal()[back] ** -2, size, grid)
    codes = _round(weight, factor, scales, zeros, groups[order].tolist(), 2**grid.bits - 1)
    return QuantizedWeight(codes[:, back], scales, zeros.byte(), groups, 8 if grid.bits > 4 else 4)


def _inverse_factor(hessian: Tensor, damping: float) -> Tensor:
    """The upper triangle U for which U'U is the damped Hessian's inverse."""
    diagonal = hessian.diagonal()
    # Damps each input by its own size. The usual mean would be dominated by a few outliers.
    sizes = diagonal + (diagonal.median() or diagonal.mean() or 1)
    while damping < math.inf:
        lower, failed = torch.linalg.cholesky_ex((hessian + (damping * sizes).diag()).flip(0, 1))
        if not failed:
            identity = torch.eye(len(lower), device=lower.device)
            factor: Tensor = torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
            return factor
        damping *= 4
    raise ArithmeticError("the Hessian is not finite")


def _search(weight: Tensor, cost: Tensor, size: int, grid: Grid) -> tuple[Tensor, Tensor]:
    """The scales and zero points [outputs, groups] with the least error, at `cost` by input."""
    top, padding = 2**grid.bits - 1, -len(cost) % size
    cost = pad(cost / cost.max(), (0, padding)).view(-1, size)
    found = []
    for rows in weight.split(max(1, _WEIGHTS_AT_ONCE[weight.device.type] // weight.shape[1])):
        x = pad(rows, (0, padding)).view(len(rows), -1, size)
        low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
        if grid.symmetric:
            high = torch.maximum(high * top / (top - 1), -low * top / (top + 1))
            low = -high
        fits = []
        for clip in _CLIPS:
            scale = ((high - low) / (top + clip)).clamp(2**-24, 65504).half().float()
            steps, centre = x / scale, (top - (high + low) / scale) / 2
            for zero in [centre.ceil()] if grid.symmetric else [centre.floor(), centre.ceil()]:
                zero = zero.clamp(1, top)  # readers disagree on how the older layout holds a 0
                miss = steps.round().clamp_(-zero, top - zero).sub_(steps)
                error = miss.square_().mul_(cost).sum(-1, keepdim=True) * scale**2
                fits.append(torch.cat([scale, zero, error], dim=-1))
        tried = torch.stack(fits)
        found.append(tried.take_along_dim(tried[..., 2:].argmin(0, keepdim=True), 0)[0])
    scales, zeros, _ = torch.cat(found).unbind(-1)
    return scales, zeros


def _round(
    weight: Tensor, factor: Tensor, scales: Tensor, zeros: Tensor, groups: list[int], top: int
) -> Tensor:
    left, scales, zeros = (x.T.contiguous() for x in (weight, scales, zeros))
    codes = torch.empty_like(left, dtype=torch.uint8)
    factor = factor / factor.diagonal()[:, None]
    for start in range(0, len(left), _BLOCK):
        stop = min(start + _BLOCK, len(left))
        # A row of `left` becomes its own rounding error.
        for i in range(start, stop):
            row, scale, zero = left[i], scales[groups[i]], zeros[groups[i]]
            row.addmv_(left[start:i].T, factor[start:i, i], alpha=-1)
            codes[i] = code = zero.addcdiv(row, scale).round_().clamp_(0, top)
            row.addcmul_(zero - code, scale)
        left[stop:].addmm_(factor[start:stop, stop:].T, left[start:stop], alpha=-1)
    return codes.T
