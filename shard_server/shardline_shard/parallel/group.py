from typing import TYPE_CHECKING

from torch import Tensor

from shardline_shard.sampling import Ints

if TYPE_CHECKING:
    from shardline_shard.ops.cpu._kernels import SharedGroup


class Group:
    """The shards of one replica, for one session with a router. This base is a shard alone."""

    rank = 0
    size = 1
    native: "SharedGroup | None" = None  # if C++ can run the all-reduce by itself

    def join(self) -> None:
        """Waits for the others."""

    def all_reduce(self, x: Tensor) -> None:
        """Sums x over the ranks, in place and in rank order, so that all get the same bits."""

    def gather(self, x: Tensor, widths: list[int]) -> Tensor | None:
        """Gives rank 0 everyone's x [rows, widths[rank]], side by side."""
        return x

    def broadcast(self, x: Ints) -> None:
        """Overwrites x with rank 0's."""

    def abort(self) -> None:
        """From any thread: makes every wait for the others raise."""

    def close(self) -> None:
        pass
