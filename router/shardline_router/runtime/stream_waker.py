"""Wakes the streams a few at a time, so that the shards never wait behind all of their writes.

The loop never idles while one waits for its turn. When it cannot keep up, a step's result comes in
between two turns, and a stream's tokens then share a write, which is most of their cost.
"""

import asyncio
from collections import deque

AT_ONCE = 64  # fewer would save little more, and make a busy router's streams jerkier


class StreamWaker:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._woken = 0  # in this pass of the loop
        self._waiting: deque[asyncio.Future[None]] = deque()

    def wake(self, reader: asyncio.Future[None]) -> None:
        if self._woken == AT_ONCE:
            self._waiting.append(reader)
        elif not reader.cancelled():
            if not self._woken:
                self._loop.call_soon(self._next_pass)
            self._woken += 1
            reader.set_result(None)

    def _next_pass(self) -> None:
        self._woken = 0
        while self._waiting and self._woken < AT_ONCE:
            self.wake(self._waiting.popleft())
