"""Memory for the CPU kernels: aligned, zeroed, on huge pages, and committed when written."""

import contextlib
import math
import mmap
import os

import torch
from torch import Tensor

_ARENA_BYTES = 64 << 20
_HUGE_PAGE_BYTES = 2 << 20


def mapped(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A zeroed tensor in a separate anonymous mapping, which is unmapped when it is freed."""
    area = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    # The start keeps small pages. Otherwise one token would commit a huge page in every layer's
    # cache. The call fails if the system has no huge pages, or the mapping is too small for one.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        area.madvise(mmap.MADV_HUGEPAGE, _HUGE_PAGE_BYTES)
    return torch.frombuffer(area, dtype=dtype).view(shape)


class Arena:
    """A bump allocator for weights, so that those smaller than a huge page can share one.

    Tensors are zeroed and aligned to 64 bytes. A mapping is freed with the last tensor in it. With
    several NUMA nodes, each gets an equal run of a tensor, which is the part that its threads read.
    """

    def __init__(self, nodes: list[set[int]]) -> None:
        self._free, self._nodes = torch.empty(0, dtype=torch.uint8), nodes

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > _ARENA_BYTES // 4:
            taken = mapped((size,), torch.uint8)
        else:
            if size > len(self._free):
                self._free = mapped((_ARENA_BYTES,), torch.uint8)
            taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        if self._nodes:
            self._place(taken)
        return taken.view(dtype).view(shape)

    def _place(self, data: Tensor) -> None:
        """Linux puts a page on the node that first writes it. Containers often forbid mbind."""
        allowed = os.sched_getaffinity(0)
        try:
            for cpus, part in zip(self._nodes, data.tensor_split(len(self._nodes)), strict=True):
                os.sched_setaffinity(0, cpus)
                part.numpy()[:: mmap.PAGESIZE] = 0
        finally:
            os.sched_setaffinity(0, allowed)
