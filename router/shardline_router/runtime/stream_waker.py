"""Resumes at most 64 waiting coroutines in each pass of the event loop.

One step's result has a token for every stream. If all their coroutines wrote to their clients at
once, the next result would wait behind them, and the shards would idle. With the limit, the router
handles results in between. A stream that is resumed late sends all its waiting tokens in one
write, which is cheaper too. The rest are resumed in the next pass, so none waits on an idle loop.

The HTTP server uses a second waker to pace the reading of request bodies (api/http/connection.py).
"""

import asyncio
from collections import deque

# A lower limit would hardly raise throughput, and would make a busy router's streams jerkier.
MAX_WAKES_PER_PASS = 64


class StreamWaker:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._woken = 0  # in this pass of the loop
        self._waiting: deque[tuple[asyncio.Future[None], int]] = deque()

    def wake(self, future: asyncio.Future[None], weight: int = 1) -> None:
        """Resolves the future now, or in a later pass. Futures are resolved in order.

        It counts as `weight` wakes, so a higher weight lets fewer streams into one pass.
        """
        if self._woken >= MAX_WAKES_PER_PASS:
            self._waiting.append((future, weight))
        elif not future.cancelled():
            if not self._woken:
                self._loop.call_soon(self._next_pass)
            self._woken += weight
            future.set_result(None)

    def _next_pass(self) -> None:
        self._woken = 0
        while self._waiting and self._woken < MAX_WAKES_PER_PASS:
            self.wake(*self._waiting.popleft())
