"""Collectives between GPUs. They are queued on the device, so a CUDA graph can hold them."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from shardline_shard.distributed.group import TensorParallelGroup, as_part


class NcclGroup(TensorParallelGroup):
    def __init__(
        self, store: Callable[[], dist.Store], rank: int, size: int, dtype: torch.dtype
    ) -> None:
        self.rank, self.size = rank, size
        self._store, self._dtype = store, dtype
        self._nccl: Any = None
        self._abortable = threading.Lock()

    def join(self) -> None:
        self._nccl = self._connect()
        self.all_reduce(torch.zeros(1, device=self._device()))  # NCCL connects at its first use

    def _connect(self) -> Any:
        nccl: Any = dist.ProcessGroupNCCL  # only CUDA builds have it
        options = nccl.Options()
        options._timeout = timedelta(minutes=5)
        return nccl(self._store(), self.rank, self.size, options)

    def _device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device())

    # Here wait() only orders two streams; it does not block the host.
    def all_reduce(self, x: Tensor, exact: bool = False) -> None:
        part = x if exact else as_part(x, self._dtype)
        self._nccl.allreduce([part]).wait()
        if part is not x:
            x.copy_(part)

    def gather(self, x: Tensor, widths: list[int]) -> Tensor | None:
        own = pad(x, (0, max(widths) - x.shape[1]))
        parts = own.new_empty(self.size * len(own), own.shape[1])
        self._nccl._allgather_base(parts, own).wait()
        if self.rank:
            return None
        return torch.cat(
            [p[:, :width] for p, width in zip(parts.chunk(self.size), widths, strict=True)], 1
        )

    def broadcast(self, x: Tensor) -> None:
        there = x.to(self._device())  # the reference back end samples on the host
        self._nccl.broadcast(there, 0).wait()
        if there is not x:
            x.copy_(there)

    def abort(self) -> None:
        # NCCL's abort returns only once the graphs that use it are gone, which comes after this.
        if (nccl := self._nccl) and self._abortable.acquire(blocking=False):
            threading.Thread(target=nccl.abort, daemon=True).start()
