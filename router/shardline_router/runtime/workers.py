"""Shares the router's CPU time between calls: parsing, tokenizing and rendering go through here.

Work is sized in units of about a microsecond or two: a character to tokenize, or a token to render.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

INLINE_SIZE = 2000  # up to this, a thread would cost more than it saves
BYTES_PER_UNIT = 16  # of a request to parse, or of text to copy
_INLINE_SIZE_PER_PASS = 8000  # for all calls together, in one pass of the event loop
_LARGE_SIZE = 100_000


class _Threads:
    """Work waits here and not in the executor's queue, which keeps what was cancelled."""

    def __init__(self, count: int, name: str) -> None:
        self._executor, self._free = ThreadPoolExecutor(count, name), asyncio.Semaphore(count)

    async def run(self, work: Callable[[], T]) -> T:
        await self._free.acquire()
        done = asyncio.get_running_loop().run_in_executor(self._executor, work)
        done.add_done_callback(self._finished)
        return await asyncio.shield(done)

    def _finished(self, done: "asyncio.Future[T]") -> None:
        self._free.release()
        done.exception()  # or asyncio would log it, if the caller has gone


class Workers:
    def __init__(self) -> None:
        self._small = _Threads(min(4, os.cpu_count() or 1), "work")
        # One at a time, as each may need a hundred times its size in memory while it runs.
        self._large = _Threads(1, "large-work")
        self._anonymous_turn = asyncio.Lock()
        self._inline_size = 0  # in this pass of the event loop

    async def run(self, size: int, work: Callable[[], T], anonymous: bool = False) -> T:
        if size <= INLINE_SIZE and self._inline_size < _INLINE_SIZE_PER_PASS:
            if not self._inline_size:
                asyncio.get_running_loop().call_soon(self._next_pass)
            self._inline_size += size + 1
            return work()
        # Callers without the key queue apart, so at most one is ever ahead of a caller with it.
        async with self._anonymous_turn if anonymous else contextlib.nullcontext():
            return await (self._large if size > _LARGE_SIZE else self._small).run(work)

    def _next_pass(self) -> None:
        self._inline_size = 0
