"""The contract that every tensor-parallel group keeps."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

if TYPE_CHECKING:
    from shardline_shard.ops.cpu._kernels import SharedGroup


def to_reduce_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds a partial sum for sending. float16 saturates, so that it cannot become infinite."""
    if x.dtype == dtype:
        return x
    # In float32, because bfloat16 would round the limit up to 65,536.
    return (x.float().clamp(-65504, 65504) if dtype == torch.float16 else x).to(dtype)


def sum_in_rank_order(terms: Sequence[Tensor], out: Tensor) -> None:
    """Adds in float32, so that a value has the same bits in any batch, on any device."""
    # torch makes a single 16-bit addition in float32 by itself.
    total = terms[0] if len(terms) == 2 and terms[0].dtype == out.dtype else terms[0].float()
    for term in terms[1:-1]:
        total = total + term
    torch.add(total, terms[-1], out=out)


def padded(x: Tensor, widths: list[int]) -> Tensor:
    """gloo and NCCL gather only tensors of one shape."""
    missing = max(widths) - x.shape[1]
    return (pad(x, (0, missing)) if missing else x).contiguous()


def side_by_side(parts: Sequence[Tensor], widths: list[int]) -> Tensor:
    return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)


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

    def wait_until_released(self) -> None:
        """Waits for NCCL to free its memory, which it does after `abort`, once no graph uses it."""
