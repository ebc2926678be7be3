"""Turns each window of a tower's patches into one token of the decoder's width."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shardline_shard.ops.interface import Norm, Ops


@dataclass(frozen=True)
class Projector:
    matrices: list[Any]  # with a GELU between each two
    norm: Norm | None = None  # of what `merge` gives
    pools: bool = False  # a window's patches are averaged, and not put side by side
    standardize: tuple[Tensor, Tensor] | None = None  # (average - the first) * the second

    def merge(self, windows: Tensor) -> Tensor:
        """From [tokens, patches, width] to the input of `forward`, outside any recording."""
        x = windows.mean(1) if self.pools else windows.flatten(1)
        return (x - self.standardize[0]) * self.standardize[1] if self.standardize else x

    def forward(self, ops: Ops[Any], x: Tensor) -> Tensor:
        x = ops.add_norm(x, None, self.norm) if self.norm else ops.as_activations(x)
        for matrix in self.matrices[:-1]:
            x = ops.activate(ops.linear(x, matrix), "gelu", gated=False)
        return ops.linear(x, self.matrices[-1])
