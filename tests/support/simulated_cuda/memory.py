"""One GPU's memory, behind an allocator that caches freed blocks as torch's does."""

import threading
import weakref
from dataclasses import dataclass, field

import numpy as np
import torch

CONTEXT_BYTES = 300 << 20
# Larger blocks, which only a KV cache takes, start as zeros, so that they need no real memory.
_MAX_POISONED_BYTES = 16 << 20


@dataclass(eq=False)
class Pool:
    """Where the graphs of one `graph_pool_handle` allocate. Its memory stays while one lives."""

    graphs: int = 0


@dataclass(eq=False)
class Block:
    size: int
    stream: object  # only this stream may reuse it
    pool: Pool | None
    released: bool = False  # given back to the driver
    bytes: np.ndarray = field(init=False)

    def __post_init__(self):
        self.bytes = np.zeros(self.size + 64, np.uint8)
        self.bytes = self.bytes[-self.bytes.ctypes.data % 64 :][: self.size]

    def poison(self):
        """All ones: NaN in every float type, and -1 as an integer."""
        if self.size <= _MAX_POISONED_BYTES:
            self.bytes.fill(255)


def block_of(values):
    return getattr(values.untyped_storage(), "block", None)


def by_address(values):
    """The same memory, as a graph refers to it: this does not keep the tensor allocated."""
    storage = torch.from_numpy(block_of(values).bytes).untyped_storage()
    return _tensor(storage, values.dtype, values.storage_offset(), values.shape, values.stride())


def _tensor(storage, dtype, offset, shape, strides):
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)


class Memory:
    def __init__(self, total):
        self.total, self.has_context = total, False
        self.reserved = self.allocated = self.peak_allocated = 0
        self.captures = 0  # while the allocator thinks that one is under way, it releases nothing
        self._cached = []
        self._lock = threading.RLock()

    @property
    def free(self):
        return self.total - self.reserved - CONTEXT_BYTES * self.has_context

    def allocate(self, like, stream, pool=None):
        """A host tensor with the layout of `like`. Its block is free again when it dies."""
        span = 1 + sum((n - 1) * step for n, step in zip(like.shape, like.stride(), strict=True))
        size = max(span, 1) * like.element_size()
        with self._lock:
            block = self._take(size + -size % 512, stream, pool)
            self.allocated += block.size
            self.peak_allocated = max(self.peak_allocated, self.allocated)
        block.poison()
        owner = block.bytes[:size]
        weakref.finalize(owner, self._give_back, block).atexit = False
        storage = torch.from_numpy(owner).untyped_storage()
        storage.block = block
        return _tensor(storage, like.dtype, 0, like.shape, like.stride())

    def empty_cache(self):
        with self._lock:
            for block in [] if self.captures else list(self._cached):
                if not (block.pool and block.pool.graphs):
                    self._cached.remove(block)
                    block.released = True
                    self.reserved -= block.size

    def _take(self, size, stream, pool):
        """Blocks are never split, so a small tensor leaves a far larger one alone."""
        fitting = [
            block
            for block in self._cached
            if size <= block.size <= 16 * size and block.stream is stream and block.pool is pool
        ]
        if fitting:
            self._cached.remove(block := min(fitting, key=lambda block: block.size))
            return block
        if size > self.free:
            self.empty_cache()
        if size > self.free:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
        self.has_context = True
        self.reserved += size
        return Block(size, stream, pool)

    def _give_back(self, block):
        block.poison()
        with self._lock:
            self.allocated -= block.size
            self._cached.append(block)
