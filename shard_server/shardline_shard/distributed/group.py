"""The contract that every tensor-parallel group keeps."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from shardline_shard.ops.cpu._kernels import SharedGroup


def to_reduce_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds a partial sum for sending. float16 saturates, so that it cannot become infinite."""
    return (x.clamp(-65504, 65504) if dtype == torch.float16 else x).to(dtype)


class TensorParallelGroup:
    """The shards of one replica, for one session with a router.

    Every rank calls `join` first, and then the same collectives in the same order, from one thread.
    A group is not used again after an error or an `abort`: the next session forms a new one. This
    base class is the group of a single shard, where the collectives have nothing to do.
    """

    rank = 0
    size = 1
    native: "SharedGroup | None" = None  # if C++ can run the all-reduce by itself

    def join(self) -> None:
        """Waits until every rank has connected."""

    def all_reduce(self, x: Tensor, exact: bool = False) -> None:
        """Sums x over the ranks, in place. Every rank gets the same bits.

        Each rank's x is first rounded to `--reduce-dtype`, unless `exact` is set.
        """

    def gather(self, x: Tensor, widths: list[int]) -> Tensor | None:
        """Gives rank 0 every rank's x [rows, widths[rank]] side by side, and the others None."""
        return x

    def broadcast(self, x: Tensor) -> None:
        """Overwrites x with rank 0's."""

    def abort(self) -> None:
        """Makes current and later waits for other ranks raise. Any thread may call it."""

    def close(self) -> None:
        """Releases the group's resources, without waiting for other ranks."""
