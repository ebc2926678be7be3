"""Collectives between GPUs. They are queued on the device, so a CUDA graph can capture them."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from shardline_shard.distributed.group import TensorParallelGroup, to_reduce_dtype


class NcclGroup(TensorParallelGroup):
    def __init__(
        self, store: Callable[[], dist.Store], rank: int, size: int, dtype: torch.dtype
    ) -> None:
        self.rank, self.size = rank, size
        self._store, self._dtype = store, dtype
        self._nccl: Any = None
        self._abort_once = threading.Lock()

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

    # With NCCL, wait() makes the current CUDA stream wait. It does not block the host.
    def all_reduce(self, x: Tensor, exact: bool = False) -> None:
        sent = x if exact else to_reduce_dtype(x, self._dtype)
        self._nccl.allreduce([sent]).wait()
        if sent is not x:
            x.copy_(sent)

    def gather(self, x: Tensor, widths: list[int]) -> Tensor | None:
        local = pad(x, (0, max(widths) - x.shape[1]))
        received = local.new_empty(self.size * len(local), local.shape[1])
        self._nccl._allgather_base(received, local).wait()
        if self.rank:
            return None
        return torch.cat(
            [p[:, :width] for p, width in zip(received.chunk(self.size), widths, strict=True)], 1
        )

    def broadcast(self, x: Tensor) -> None:
        on_device = x.to(self._device())  # the reference back end samples on the host
        self._nccl.broadcast(on_device, 0).wait()
        if on_device is not x:
            x.copy_(on_device)

    def abort(self) -> None:
        # NCCL's abort blocks until the CUDA graphs that use the communicator are freed. They are
        # freed only after this method returns, so the abort needs a thread.
        if (nccl := self._nccl) and self._abort_once.acquire(blocking=False):
            threading.Thread(target=nccl.abort, daemon=True).start()
