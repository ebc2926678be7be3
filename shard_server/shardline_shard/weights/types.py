from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import torch
from torch import Tensor


@dataclass(frozen=True)
class QuantizedWeight:
    """weight[n, k] = scales[n, g] * (codes[n, k] - zeros[n, g] * zero_step), for g = groups[k].

    One byte a code, so it lives only until a back end has packed it.
    """

    codes: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # float32 [outputs, groups]
    zeros: Tensor  # uint8 [outputs, groups]
    groups: Tensor  # int64 [inputs]
    bits: Literal[4, 8]  # narrower codes are widened
    zero_step: float = 1.0

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dequantize(self) -> Tensor:
        zeros = self.zeros.float() * self.zero_step
        return (self.codes.float() - zeros[:, self.groups]) * self.scales[:, self.groups]


# A float weight is a plain tensor [outputs, inputs].
Weight: TypeAlias = Tensor | QuantizedWeight


def fuse(weights: Sequence[Weight]) -> list[Weight]:
    """Stacks neighbours along their outputs, where they have the same type and groups."""
    runs: list[list[Weight]] = []
    for weight in weights:
        if runs and _alike(runs[-1][0], weight):
            runs[-1].append(weight)
        else:
            runs.append([weight])
    return [run[0] if len(run) == 1 else _stack(run) for run in runs]


def with_biases(weights: list[Weight], bias: Tensor | None) -> list[tuple[Weight, Tensor | None]]:
    """Gives each of some weights that lie side by side its part of their bias."""
    if bias is None:
        return [(weight, None) for weight in weights]
    return list(zip(weights, bias.split([weight.shape[0] for weight in weights]), strict=True))


def _alike(a: Weight, b: Weight) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype == b.dtype
    return (
        (a.bits, a.zero_step) == (b.bits, b.zero_step)
        and a.scales.shape[1] == b.scales.shape[1]
        and torch.equal(a.groups, b.groups)
    )


def _stack(run: list[Weight]) -> Weight:
    quantized = [weight for weight in run if isinstance(weight, QuantizedWeight)]
    if not quantized:
        return torch.cat([weight for weight in run if isinstance(weight, Tensor)])
    return replace(
        quantized[0],
        codes=torch.cat([weight.codes for weight in quantized]),
        scales=torch.cat([weight.scales for weight in quantized]),
        zeros=torch.cat([weight.zeros for weight in quantized]),
    )
