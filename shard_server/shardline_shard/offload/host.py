"""The host tier: blocks in host memory. All that goes to or from the disk passes through it."""

import contextlib
import mmap
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CHECKSUM_BYTES = 16
_ALIGNMENT = 4096  # of direct I/O
# Memory is allocated in slabs of a power of two, as torch rounds pinned memory up to one.
_MIN_SLAB_BYTES, _MIN_PAGES_IN_SLAB = 16 << 20, 64


def stored_bytes(size: int) -> int:
    """What a block of this size takes in memory and on disk, with its checksum and padding."""
    return -(-(size + CHECKSUM_BYTES) // _ALIGNMENT) * _ALIGNMENT


class Entry(NamedTuple):
    """A block's place in the host tier. It stays valid until it is released or discarded."""

    key: bytes
    size: int
    pages: tuple[int, ...]


class HostTier:
    """An LRU cache over equal pages, so that it never fragments. Any thread may call it.

    A block of keys and values takes one page, and a recurrent state as many as it needs.
    """

    def __init__(
        self, block_bytes: int, kept_bytes: int, staging_bytes: int, read_bytes: int, pinned: bool
    ) -> None:
        """It keeps `kept_bytes`. Blocks on their way to the disk may fill `staging_bytes` if that
        is more, and those that come from it have `read_bytes` more."""
        self.page_bytes = page_bytes = stored_bytes(block_bytes)
        self._kept_pages = kept_bytes // page_bytes
        self._pages_for_saves = max(kept_bytes, staging_bytes) // page_bytes
        self._num_pages = self._pages_for_saves + read_bytes // page_bytes
        slab_bytes = max(_MIN_SLAB_BYTES, 1 << (_MIN_PAGES_IN_SLAB * page_bytes).bit_length())
        self._slab_pages = slab_bytes // page_bytes
        self._slabs = [
            _allocate(min(self._slab_pages, self._num_pages - first), page_bytes, pinned)
            for first in range(0, self._num_pages, self._slab_pages)
        ]
        self._arrays = [slab.numpy() for slab in self._slabs]
        self._free = list(range(self._num_pages))
        self._index: OrderedDict[bytes, tuple[int, ...]] = OrderedDict()  # oldest first
        self._holders: Counter[bytes] = Counter()  # a key that is held is not evicted
        self._lock = threading.Lock()

    def __contains__(self, key: bytes) -> bool:
        return key in self._index

    def bytes_for(self, size: int) -> int:
        """What a block of this size takes, in whole pages."""
        return -(-stored_bytes(size) // self.page_bytes) * self.page_bytes

    def arrays(self, entry: Entry, size: int) -> list[NDArray[np.uint8]]:
        """The first `size` bytes of its pages. numpy slices in a fraction of torch's time."""
        return [self._arrays[slab][row, :end] for slab, row, end in self._places(entry, size)]

    def tensors(self, entry: Entry) -> list[Tensor]:
        """The block's bytes, page by page."""
        return [self._slabs[slab][row, :end] for slab, row, end in self._places(entry, entry.size)]

    def _places(self, entry: Entry, size: int) -> Iterator[tuple[int, int, int]]:
        for page, left in zip(entry.pages, range(size, 0, -self.page_bytes), strict=False):
            yield *divmod(page, self._slab_pages), left

    def hold(self, key: bytes, size: int) -> Entry | None:
        """The block, if it is here. It stays until it is released."""
        with self._lock:
            if (pages := self._index.get(key)) is None:
                return None
            self._holders[key] += 1
            return Entry(key, size, pages)

    def reserve(self, key: bytes, size: int, for_read: bool = False) -> Entry | None:
        """Pages to fill, and then to publish or discard. None if too many are held."""
        count = self.bytes_for(size) // self.page_bytes
        with self._lock:
            if not self._shrink((self._num_pages if for_read else self._pages_for_saves) - count):
                return None
            return Entry(key, size, tuple(self._free.pop() for _ in range(count)))

    def publish(self, entry: Entry) -> Entry:
        """Lets others find a filled entry, and holds it. One that is here already wins."""
        with self._lock:
            pages = self._index.setdefault(entry.key, entry.pages)
            if pages != entry.pages:
                self._free += entry.pages
            self._holders[entry.key] += 1
            return entry._replace(pages=pages)

    def discard(self, entry: Entry) -> None:
        with self._lock:
            self._free += entry.pages

    def release(self, entries: Iterable[Entry]) -> None:
        with self._lock:
            for entry in entries:
                self._holders[entry.key] -= 1
                if not self._holders[entry.key]:
                    del self._holders[entry.key]
            self._shrink(self._kept_pages, partly=True)

    def touch(self, keys: Sequence[bytes]) -> None:
        """Makes these the most recently used. The first stays longest, as the rest need it."""
        with self._lock:
            for key in reversed(keys):
                if key in self._index:
                    self._index.move_to_end(key)

    def _shrink(self, max_used_pages: int, partly: bool = False) -> bool:
        """Evicts down to that many. If it cannot, it evicts nothing, unless `partly`."""
        excess, victims = self._num_pages - len(self._free) - max_used_pages, []
        for key, pages in self._index.items():
            if excess <= 0:
                break
            if key not in self._holders:
                victims.append(key)
                excess -= len(pages)
        if excess <= 0 or partly:
            for key in victims:
                self._free += self._index.pop(key)
        return excess <= 0


def _allocate(pages: int, page_bytes: int, pinned: bool) -> Tensor:
    if pinned:
        return torch.empty(pages, page_bytes, dtype=torch.uint8, pin_memory=True)
    area = mmap.mmap(-1, pages * page_bytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # the system may have no huge pages
        area.madvise(mmap.MADV_HUGEPAGE)
    slab = torch.frombuffer(area, dtype=torch.uint8)
    # Commits it now: a page fault would cost a step many times more than the copy itself.
    slab.numpy()[:: mmap.PAGESIZE] = 0
    return slab.view(pages, page_bytes)
