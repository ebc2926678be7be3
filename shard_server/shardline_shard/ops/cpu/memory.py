"""Memory for the CPU kernels: aligned, zeroed, on huge pages, and taken only when written."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_ARENA_BYTES = 64 << 20
_HUGE_PAGE_BYTES = 2 << 20


def mapped(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A tensor with a mapping of its own, which goes back to the system with it."""
    area = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    # Small pages at the start, or one token would cost a huge page in every layer's cache.
    with contextlib.suppress(AttributeError, OSError, ValueError):  # none here, or too small
        area.madvise(mmap.MADV_HUGEPAGE, _HUGE_PAGE_BYTES)
    return torch.frombuffer(area, dtype=dtype).view(shape)


class Arena:
    """Lays weights end to end, as most are smaller than a huge page."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > _ARENA_BYTES // 4:
            return mapped(shape, dtype)
        if size > len(self._rest):
            self._rest = mapped((_ARENA_BYTES,), torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[size + -size % 64 :]
        return taken.view(dtype).view(shape)
