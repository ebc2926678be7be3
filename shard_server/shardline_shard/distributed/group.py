from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from shardline_shard.ops.cpu._kernels import SharedGroup


def as_part(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A part of a sum, as it travels."""
    return (x.clamp(-65504, 65504) if dtype == torch.float16 else x).to(dtype)


class TensorParallelGroup:
    """The shards of one replica, for one session with a router. This base is a shard alone."""

    rank = 0
    size = 1
    native: "SharedGroup | None" = None  # if C++ can run the all-reduce by itself

    def join(self) -> None:
        """Waits for the others."""

    def all_reduce(self, x: Tensor, exact: bool = False) -> None:
        """Sums x over the ranks, in place. All get the same bits; `exact` rounds no part."""

    def gather(self, x: Tensor, widths: list[int]) -> Tensor | None:
        """Gives rank 0 everyone's x [rows, widths[rank]], side by side."""
        return x

    def broadcast(self, x: Tensor) -> None:
        """Overwrites x with rank 0's."""

    def abort(self) -> None:
        """From any thread: makes every wait for the others raise."""

    def close(self) -> None:
        pass
