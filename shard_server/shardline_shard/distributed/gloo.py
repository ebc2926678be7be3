"""Collectives over TCP, for CPU shards on several hosts, and for shards that share a GPU."""

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardline_shard.distributed.group import (
    TensorParallelGroup,
    padded,
    side_by_side,
    sum_in_rank_order,
    to_reduce_dtype,
)
from shardline_shard.distributed.waiting import (
    POLL_SECONDS,
    as_connection_error,
    call_until_aborted,
    raise_if_aborted,
)

# The router notices a lost peer much sooner. This timeout only frees the threads that still wait
# for one.
_TIMEOUT = timedelta(minutes=5)
_POLL = timedelta(seconds=POLL_SECONDS)


class GlooGroup(TensorParallelGroup):
    """gloo cannot be interrupted, so it runs on other threads while the caller polls for aborts.

    Tensors on a GPU are copied to the host and back, so a CUDA graph cannot capture these calls.
    """

    def __init__(
        self, store: Callable[[], dist.Store], host: str, rank: int, size: int, dtype: torch.dtype
    ) -> None:
        self.rank, self.size = rank, size
        self._store, self._host, self._dtype = store, host, dtype
        self._aborted = threading.Event()
        self._gloo: Any = None
        self._work: Any = None

    def join(self) -> None:
        def connect() -> Any:
            gloo: Any = dist.ProcessGroupGloo
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=self._host)]
            options._timeout, options._threads = _TIMEOUT, 1
            return gloo(self._store(), self.rank, self.size, options)

        self._gloo = call_until_aborted(connect, self._aborted)

    def all_reduce(self, x: Tensor, exact: bool = False) -> None:
        # gloo's all-reduce sums in an order that depends on the tensor's size. Gathering and then
        # adding in rank order gives a row the same bits in any batch.
        on_host = x.cpu()
        local = on_host if exact else to_reduce_dtype(on_host, self._dtype)
        received = [torch.empty_like(local) for _ in range(self.size)]
        self._wait(self._gloo.allgather([received], [local]))
        sum_in_rank_order(received, on_host)
        if on_host is not x:
            x.copy_(on_host)

    def gather(self, x: Tensor, widths: list[int]) -> Tensor | None:
        local = padded(x.cpu(), widths)
        received = [torch.empty_like(local) for _ in widths if self.rank == 0]
        options = dist.GatherOptions()
        options.rootRank = 0
        self._wait(self._gloo.gather([received] if received else [], [local], options))
        return side_by_side(received, widths).to(x.device) if received else None

    def broadcast(self, x: Tensor) -> None:
        on_host = x.cpu()
        self._wait(self._gloo.broadcast(on_host, 0))
        if on_host is not x:
            x.copy_(on_host)

    def _wait(self, work: Any) -> None:
        self._work = work
        while not work.is_completed():
            raise_if_aborted(self._aborted)
            with contextlib.suppress(RuntimeError):  # a timeout; a real error is raised below
                work.wait(_POLL)
        with as_connection_error():
            work.wait()

    def abort(self) -> None:
        self._aborted.set()

    def close(self) -> None:
        def keep_alive(gloo: Any, work: Any) -> None:
            with contextlib.suppress(RuntimeError):
                work.wait()

        # gloo's destructor blocks until its last operation ends, so another thread keeps the last
        # reference.
        if self._work is not None and not self._work.is_completed():
            threading.Thread(target=keep_alive, args=(self._gloo, self._work), daemon=True).start()
        self._gloo = self._work = None
