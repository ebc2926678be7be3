"""Writes to a stream that its reader cannot hold for ever."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from shardline_router.api.grpc.calls import Context


@contextlib.asynccontextmanager
async def writing(
    context: Context, seconds: float
) -> AsyncIterator[Callable[[object], Awaitable[None]]]:
    """Gives a write that may take `seconds`. One timer watches them all, as it is slow to set."""
    loop = asyncio.get_running_loop()
    due: float | None = None
    timer: asyncio.TimerHandle

    async def write(message: object) -> None:
        nonlocal due
        due = loop.time() + seconds
        await context.write(message)
        due = None

    def watch() -> None:
        nonlocal timer
        if due is not None and due <= loop.time():
            limit.reschedule(due)
        else:
            timer = loop.call_at(due or loop.time() + seconds, watch)

    timer = loop.call_later(seconds, watch)
    try:
        async with asyncio.timeout(None) as limit:
            yield write
    except TimeoutError:
        raise ConnectionAbortedError("the stream was not read (--idle-timeout)") from None
    finally:
        timer.cancel()
