"""Collectives over TCP, for shards on several hosts."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from shardline_shard.distributed.group import TensorParallelGroup, to_reduce_dtype

# The router notices a lost peer much sooner. This timeout only frees the threads that still wait
# for one.
_TIMEOUT = timedelta(minutes=5)
_POLL = timedelta(milliseconds=100)


@contextlib.contextmanager
def _as_connection_error() -> Iterator[None]:
    """torch raises a plain RuntimeError for a lost peer, which would look like a bug here."""
    try:
        yield
    except RuntimeError as error:
        first_line = str(error).partition("\n")[0]
        raise ConnectionError(f"the link to another shard failed: {first_line}") from None


class GlooGroup(TensorParallelGroup):
    """gloo cannot be interrupted, so it runs on other threads while the caller polls for aborts."""

    def __init__(
        self, store: Callable[[], dist.Store], host: str, rank: int, size: int, dtype: torch.dtype
    ) -> None:
        self.rank, self.size = rank, size
        self._store, self._host, self._dtype = store, host, dtype
        self._aborted = False
        self._gloo: Any = None
        self._work: Any = None

    def join(self) -> None:
        joined: Future[Any] = Future()

        def connect() -> None:
            try:
                gloo: Any = dist.ProcessGroupGloo
                options = gloo._Options()
                options._devices = [gloo.create_device(hostname=self._host)]
                options._timeout, options._threads = _TIMEOUT, 1
                joined.set_result(gloo(self._store(), self.rank, self.size, options))
            except Exception as error:
                joined.set_exception(error)

        thread = threading.Thread(target=connect, daemon=True)
        thread.start()
        while not joined.done():
            self._raise_if_aborted()
            thread.join(_POLL.total_seconds())
        with _as_connection_error():
            self._gloo = joined.result()

    def all_reduce(self, x: Tensor, exact: bool = False) -> None:
        # gloo's all-reduce sums in an order that depends on the tensor's size. Gathering and then
        # adding in rank order gives a row the same bits in any batch.
        local = x.clone() if exact else to_reduce_dtype(x, self._dtype)
        received = [torch.empty_like(local) for _ in range(self.size)]
        self._wait(self._gloo.allgather([received], [local]))
        x.copy_(received[0])
        for x_of_rank in received[1:]:
            x += x_of_rank

    def gather(self, x: Tensor, widths: list[int]) -> Tensor | None:
        local = pad(x, (0, max(widths) - x.shape[1]))
        received = [torch.empty_like(local) for _ in widths if self.rank == 0]
        options = dist.GatherOptions()
        options.rootRank = 0
        self._wait(self._gloo.gather([received] if received else [], [local], options))
        if not received:
            return None
        return torch.cat(
            [x_of_rank[:, :width] for x_of_rank, width in zip(received, widths, strict=True)], 1
        )

    def broadcast(self, x: Tensor) -> None:
        self._wait(self._gloo.broadcast(x, 0))

    def _wait(self, work: Any) -> None:
        self._work = work
        while not work.is_completed():
            self._raise_if_aborted()
            with contextlib.suppress(RuntimeError):  # a timeout; a real error is raised below
                work.wait(_POLL)
        with _as_connection_error():
            work.wait()

    def _raise_if_aborted(self) -> None:
        if self._aborted:
            raise ConnectionAbortedError("the group was given up")

    def abort(self) -> None:
        self._aborted = True

    def close(self) -> None:
        def keep_alive(gloo: Any, work: Any) -> None:
            with contextlib.suppress(RuntimeError):
                work.wait()

        # gloo's destructor blocks until its last operation ends, so another thread keeps the last
        # reference.
        if self._work is not None and not self._work.is_completed():
            threading.Thread(target=keep_alive, args=(self._gloo, self._work), daemon=True).start()
        self._gloo = self._work = None
