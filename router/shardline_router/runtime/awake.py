"""Timeouts that do not run out while this process is suspended.

After Ctrl-Z, a paused container or a long stall, an ordinary timer fires before the answers that
arrived meanwhile are read, and healthy peers look hung. These timeouts count several shorter waits
instead, so a suspension of any length uses up only one of them.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

CHECKS = 4  # A timeout is split into this many waits.


async def wait_for(awaitable: Awaitable[T], seconds: float) -> T:
    """Like `asyncio.wait_for`."""
    future = asyncio.ensure_future(awaitable)
    try:
        for _ in range(CHECKS):
            await asyncio.wait([future], timeout=seconds / CHECKS)
            if future.done():
                return future.result()
        raise TimeoutError
    finally:
        future.cancel()


async def sleep(seconds: float) -> None:
    for _ in range(CHECKS):
        await asyncio.sleep(seconds / CHECKS)


def watch(
    is_healthy: Callable[[], bool], seconds: float, on_stall: Callable[[], object]
) -> Callable[[], None]:
    """Calls `on_stall` from a new thread once `is_healthy` has been false for `seconds`.
    Returns the function that stops watching."""
    stopped = threading.Event()

    def run() -> None:
        misses = 0
        while misses < CHECKS:
            if stopped.wait(seconds / CHECKS):
                return
            misses = 0 if is_healthy() else misses + 1
        on_stall()

    threading.Thread(target=run, daemon=True).start()
    return stopped.set
