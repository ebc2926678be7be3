"""Shares the router's CPU time among calls. Parsing, tokenizing and rendering go through here."""

import asyncio
import contextlib
import os
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

INLINE_COST = 2000  # Work up to this cost runs on the event loop, as a thread would take longer.
BYTES_PER_UNIT = 16  # Parsing or copying this many bytes is one unit of work.
_INLINE_COST_PER_PASS = 8000  # for all calls together, in one pass of the event loop
_LARGE_COST = 100_000  # Larger work has a queue of its own, so that it delays no small work.


class _Threads:
    """A thread pool whose work waits on a semaphore. The executor's queue keeps cancelled work."""

    def __init__(self, count: int, name: str) -> None:
        self._executor, self._free = ThreadPoolExecutor(count, name), asyncio.Semaphore(count)
        # A tenant's backlog waits here, so that other tenants' work does not queue behind it.
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(count)
        )

    async def run(self, work: Callable[[], T], tenant: str) -> T:
        async with self._turns[tenant]:
            await self._free.acquire()
            done = asyncio.get_running_loop().run_in_executor(self._executor, work)
            done.add_done_callback(self._finished)
            return await asyncio.shield(done)

    def _finished(self, done: "asyncio.Future[T]") -> None:
        self._free.release()
        done.exception()  # Marks it as retrieved, or asyncio would log it if the caller has gone.


class Workers:
    """Runs CPU work on the event loop or on a thread, depending on its cost.

    One unit of cost is a microsecond or two: a character to tokenize, or a token to render.
    """

    def __init__(self) -> None:
        self._small = _Threads(min(4, os.cpu_count() or 1), "work")
        # Large work runs one at a time, because it may need a hundred times its size in memory.
        self._large = _Threads(1, "large-work")
        self._anonymous_lock = asyncio.Lock()
        self._inline_cost = 0  # in this pass of the event loop

    async def run(
        self, cost: int, work: Callable[[], T], anonymous: bool = False, tenant: str = ""
    ) -> T:
        if cost <= INLINE_COST and self._inline_cost < _INLINE_COST_PER_PASS:
            if not self._inline_cost:
                asyncio.get_running_loop().call_soon(self._next_pass)
            self._inline_cost += cost + 1
            return work()
        # Callers without the API key go one at a time, so at most one delays a caller with it.
        async with self._anonymous_lock if anonymous else contextlib.nullcontext():
            return await (self._large if cost > _LARGE_COST else self._small).run(work, tenant)

    def _next_pass(self) -> None:
        self._inline_cost = 0
