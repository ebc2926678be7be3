"""Limits how many waiting readers resume in one pass of the event loop.

The engine uses one waker for streams. A step's result can then be handled between two groups of
them, so the shards never wait behind every stream's write. Tokens that arrive for a waiting stream
share its next write, which saves most of their cost. The loop never idles while a reader waits.

The HTTP server uses another to pace the reading of request bodies (api/http/connection.py).
"""

import asyncio
from collections import deque

# A lower limit would save little more time, and make a busy router's streams jerkier.
MAX_WAKES_PER_PASS = 64


class StreamWaker:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._woken = 0  # in this pass of the loop
        self._waiting: deque[asyncio.Future[None]] = deque()

    def wake(self, reader: asyncio.Future[None]) -> None:
        """Resolves the future now, or in a later pass. Readers are woken in order."""
        if self._woken == MAX_WAKES_PER_PASS:
            self._waiting.append(reader)
        elif not reader.cancelled():
            if not self._woken:
                self._loop.call_soon(self._next_pass)
            self._woken += 1
            reader.set_result(None)

    def _next_pass(self) -> None:
        self._woken = 0
        while self._waiting and self._woken < MAX_WAKES_PER_PASS:
            self.wake(self._waiting.popleft())
