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

from shardline_shard.distributed.group import TensorParallelGroup, as_part

# Only frees what a lost peer left behind: the router notices the loss much sooner.
_TIMEOUT = timedelta(minutes=5)
_POLL = timedelta(milliseconds=100)


@contextlib.contextmanager
def _as_connection_error() -> Iterator[None]:
    """torch reports a peer that has gone as it would a bug."""
    try:
        yield
    except RuntimeError as error:
        first_line = str(error).partition("\n")[0]
        raise ConnectionError(f"the link to another shard failed: {first_line}") from None


class GlooGroup(TensorParallelGroup):
    """gloo cannot be interrupted, so it works on other threads while this one watches abort()."""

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
            self._check()
            thread.join(_POLL.total_seconds())
        with _as_connection_error():
            self._gloo = joined.result()

    def all_reduce(self, x: Tensor, exact: bool = False) -> None:
        # gloo's own all-reduce sums in an order that depends on the tensor's size.
        own = x.clone() if exact else as_part(x, self._dtype)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        self._wait(self._gloo.allgather([parts], [own]))
        x.copy_(parts[0])
        for part in parts[1:]:
            x += part

    def gather(self, x: Tensor, widths: list[int]) -> Tensor | None:
        own = pad(x, (0, max(widths) - x.shape[1]))
        parts = [torch.empty_like(own) for _ in widths if self.rank == 0]
        options = dist.GatherOptions()
        options.rootRank = 0
        self._wait(self._gloo.gather([parts] if parts else [], [own], options))
        if not parts:
            return None
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def broadcast(self, x: Tensor) -> None:
        self._wait(self._gloo.broadcast(x, 0))

    def _wait(self, work: Any) -> None:
        self._work = work
        while not work.is_completed():
            self._check()
            with contextlib.suppress(RuntimeError):  # a timeout; a real error is raised below
                work.wait(_POLL)
        with _as_connection_error():
            work.wait()

    def _check(self) -> None:
        if self._aborted:
            raise ConnectionAbortedError("the group was given up")

    def abort(self) -> None:
        self._aborted = True

    def close(self) -> None:
        def hold(gloo: Any, work: Any) -> None:
            with contextlib.suppress(RuntimeError):
                work.wait()

        # Dropping the group blocks until its last operation has ended.
        if self._work is not None and not self._work.is_completed():
            threading.Thread(target=hold, args=(self._gloo, self._work), daemon=True).start()
        self._gloo = self._work = None
