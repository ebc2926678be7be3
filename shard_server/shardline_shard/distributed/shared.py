"""Collectives through shared memory, for shards on one host."""

import mmap
import os
import threading
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shardline_proto import scratch
from shardline_shard.common.errors import LoadError
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.ops.cpu import _kernels
from shardline_shard.ops.cpu.packing import STORAGE

_CHECK_SECONDS = 1.0


class SharedMemoryGroup(TensorParallelGroup):
    """Every rank maps the file at `path`, and the C++ extension runs the collectives in it.

    The result of `gather` is valid only until the next one, which reuses its buffer.
    """

    native: _kernels.SharedGroup

    def __init__(self, path: Path, rank: int, size: int, dtype: torch.dtype) -> None:
        self.rank, self.size, self._path = rank, size, path
        self._gathered = torch.empty(0, 0)
        length = _kernels.SharedGroup.bytes_for(size)
        file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            scratch.mark_in_use(file)  # for as long as the mapping lasts
            self._inode = os.fstat(file).st_ino
            # Allocates the memory now, so that a full tmpfs is an error here and not a SIGBUS in a
            # step.
            os.posix_fallocate(file, 0, length)
            memory = np.frombuffer(mmap.mmap(file, length), np.uint8)
        except OSError:
            self.close()
            raise
        finally:
            os.close(file)
        self.native = _kernels.SharedGroup(memory, rank, size, STORAGE[dtype])

    def join(self) -> None:
        finished, removed = threading.Event(), threading.Event()

        def watch() -> None:
            # If a temp file cleaner removes the file, a later peer creates another, and the two
            # would wait forever. A peer that has joined also removes it, but then this rank is
            # about to finish. So a missing file aborts the join only at the next check.
            existed = True
            while not finished.wait(_CHECK_SECONDS):
                if not existed:
                    removed.set()
                    return self.abort()
                existed = self._file_exists()

        threading.Thread(target=watch, daemon=True).start()
        try:
            self.broadcast(torch.zeros(1))
        except _kernels.GroupAborted:
            if removed.is_set():
                raise LoadError(f"{self._path} was removed before every shard had it") from None
            raise
        finally:
            finished.set()
        # Every rank has mapped the file. Removing it now means that even SIGKILL leaves nothing
        # behind.
        self.close()

    def _file_exists(self) -> bool:
        try:
            return self._path.stat().st_ino == self._inode
        except OSError:
            return False

    def all_reduce(self, x: Tensor, exact: bool = False) -> None:
        assert x.is_contiguous()
        floats = x.float()  # x is 16-bit in Triton's interpreter
        self.native.all_reduce(floats.numpy(), exact)
        if floats is not x:
            x.copy_(floats)

    def gather(self, x: Tensor, widths: list[int]) -> Tensor | None:
        if self.rank == 0 and len(self._gathered) < len(x):
            self._gathered = torch.empty(len(x), sum(widths))
        self.native.gather(x.float().numpy(), widths, self._gathered.numpy())
        return self._gathered[: len(x)] if self.rank == 0 else None

    def broadcast(self, x: Tensor) -> None:
        self.native.broadcast(x.numpy())

    def abort(self) -> None:
        self.native.abort()

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
