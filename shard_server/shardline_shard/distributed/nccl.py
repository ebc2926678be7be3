"""Collectives between GPUs. They are queued on the device, so a CUDA graph can capture them."""

import contextlib
import os
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions

from shardline_shard.distributed.group import (
    TensorParallelGroup,
    padded,
    side_by_side,
    sum_in_rank_order,
    to_reduce_dtype,
)
from shardline_shard.distributed.waiting import (
    as_connection_error,
    call_until_aborted,
    raise_if_aborted,
)

# The router notices a lost peer, and the survivors then abort. torch's own handling is for
# training jobs: it would end the survivors too, after a minute's pause for a debug dump.
_LEAVE_ERRORS_TO_US = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}
_GATHERED_VALUES = 1 << 26  # an ordered all-reduce gathers this many at a time, to bound its memory
_CALL_SECONDS = 1  # a call that has taken this long is waiting for a peer
_RELEASE_SECONDS = 10


class NcclGroup(TensorParallelGroup):
    def __init__(
        self,
        store: Callable[[], dist.Store],
        rank: int,
        size: int,
        dtype: torch.dtype,
        device: torch.device,
        deterministic: bool,
    ) -> None:
        self.rank, self.size = rank, size
        self._store, self._dtype, self._device = store, dtype, device
        self._deterministic = deterministic
        self._nccl: Any = None
        self._aborted, self._released = threading.Event(), threading.Event()
        self._abort_once, self._calling = threading.Lock(), threading.Lock()

    def join(self) -> None:
        call_until_aborted(self._connect, self._aborted)

    def _connect(self) -> None:
        os.environ.update(_LEAVE_ERRORS_TO_US)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        backend: Any = dist.ProcessGroupNCCL  # only CUDA builds have it
        options = backend.Options()
        options._timeout = timedelta(minutes=5)
        self._nccl = nccl = backend(self._store(), self.rank, self.size, options)
        try:
            ranks = torch.ones(1, device=self._device)
            self.all_reduce(ranks, exact=True)  # NCCL connects at its first use
            ranks.item()
        finally:
            if self._aborted.is_set():  # an earlier abort may have found no communicator yet
                nccl.abort()

    def all_reduce(self, x: Tensor, exact: bool = False) -> None:
        if not self._deterministic:
            sent = x if exact else to_reduce_dtype(x, self._dtype)
            self._queue("allreduce", dist.AllreduceOptions(), [sent])
            if sent is not x:
                x.copy_(sent)
            return
        # NCCL's order of summing depends on the tensor's size, and on a value's place in it.
        for piece in x.view(-1).split(_GATHERED_VALUES // self.size):
            sent = piece if exact else to_reduce_dtype(piece, self._dtype)
            sum_in_rank_order(self._all_gather(sent), piece)

    def gather(self, x: Tensor, widths: list[int]) -> Tensor | None:
        received = self._all_gather(padded(x, widths))
        return None if self.rank else side_by_side(received, widths)

    def broadcast(self, x: Tensor) -> None:
        on_device = x.to(self._device)  # the reference back end samples on the host
        self._queue("broadcast", dist.BroadcastOptions(), [on_device])  # the root is 0 by default
        if on_device is not x:
            x.copy_(on_device)

    def _all_gather(self, x: Tensor) -> tuple[Tensor, ...]:
        received = x.new_empty(self.size * len(x), *x.shape[1:])
        self._queue("_allgather_base", AllgatherOptions(), received, x)
        return received.chunk(self.size)

    def _queue(self, collective: str, options: Any, *tensors: object) -> None:
        options.asyncOp = False  # runs it on the current stream, so nothing has to wait for it
        with self._calling, as_connection_error():
            # A call would block on the lock that torch holds for the whole of an abort.
            raise_if_aborted(self._aborted)
            if work := getattr(self._nccl, collective)(*tensors, options):
                work.wait()

    def abort(self) -> None:
        # NCCL's abort blocks until the CUDA graphs that use the communicator are freed. They are
        # freed only after this method returns, so the abort needs a thread.
        self._aborted.set()
        if self._abort_once.acquire(blocking=False):
            threading.Thread(target=self._abort_nccl, daemon=True).start()

    def _abort_nccl(self) -> None:
        if self._calling.acquire(timeout=_CALL_SECONDS):  # lets a call that has begun finish
            self._calling.release()
        if nccl := self._nccl:
            with contextlib.suppress(RuntimeError):
                nccl.abort()
        self._released.set()

    def wait_until_released(self) -> None:
        self._released.wait(_RELEASE_SECONDS)
