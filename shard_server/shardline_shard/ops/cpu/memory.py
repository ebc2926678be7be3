"""Memory for the CPU kernels: aligned, zeroed, on huge pages, and committed when written."""

import contextlib
import math
import mmap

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

    Tensors are zeroed and aligned to 64 bytes. A mapping is freed with the last tensor in it.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > _ARENA_BYTES // 4:
            return mapped(shape, dtype)
        if size > len(self._free):
            self._free = mapped((_ARENA_BYTES,), torch.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken.view(dtype).view(shape)
