"""Limits the memory that gRPC holds for messages that are still arriving.

gRPC buffers a message until it is complete, and does not say how large it will be. So only a few
are read at once, and flow control makes the other senders wait.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import Any

import grpc

from shardline_router.api.grpc.status import Context, abort
from shardline_router.core.errors import ErrorKind, RequestError

_MAX_KEYLESS_MESSAGE_BYTES = 4096  # the limit for health and reflection messages


class ReadLimiter:
    """Allows `max_calls` open calls, of which `max_reads` may be receiving a message.

    A read may take `timeout` seconds, but only `busy_timeout` while others wait for a permit.
    """

    def __init__(self, max_calls: int, max_reads: int, busy_timeout: float, timeout: float) -> None:
        self._max_calls, self._busy_timeout, self._timeout = max_calls, busy_timeout, timeout
        self._num_calls, self._free_permits = 0, max_reads
        self._reading: dict[asyncio.Timeout, float] = {}  # each read's start time
        self._waiting: deque[tuple[float, asyncio.Future[None]]] = deque()
        self._loop = asyncio.get_running_loop()

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Counts a call as open for the length of the block, or refuses it."""
        if self._num_calls >= self._max_calls:
            raise RequestError(
                ErrorKind.OVERLOADED,
                f"{self._max_calls} calls are open (--max-connections); try again shortly",
            )
        self._num_calls += 1
        try:
            yield
        finally:
            self._num_calls -= 1

    async def read(self, context: Context) -> bytes | None:
        """Returns the next message, or None if the client has no more to send."""
        await self._acquire()
        start = self._loop.time()
        try:
            seconds = min(self._busy_timeout, self._timeout) if self._waiting else self._timeout
            async with asyncio.timeout(seconds) as limit:
                self._reading[limit] = start
                try:
                    data = await context.read()
                finally:
                    del self._reading[limit]
        except TimeoutError:
            if self._loop.time() - start > self._timeout - 0.01:
                raise ConnectionAbortedError("no message came (--idle-timeout)") from None
            reason = (
                f"the message took over {self._busy_timeout:g} s while others waited; try again"
            )
            raise RequestError(ErrorKind.OVERLOADED, reason) from None
        finally:
            self._release()
        return data if isinstance(data, bytes) else None

    async def _acquire(self) -> None:
        if self._free_permits:
            self._free_permits -= 1
            return
        if not self._waiting:
            for limit, start in self._reading.items():
                if not limit.expired():
                    limit.reschedule(start + min(self._busy_timeout, self._timeout))
        permit = self._loop.create_future()
        self._waiting.append(entry := (self._loop.time(), permit))
        try:
            await permit
        except asyncio.CancelledError:
            if not permit.cancelled():
                self._release()
            elif entry in self._waiting:
                self._waiting.remove(entry)
            raise

    def _release(self) -> None:
        while self._waiting:
            # A queue this slow is probably full of stalled senders, so serve the newest first.
            stalled = self._loop.time() - self._waiting[0][0] > self._busy_timeout / 2
            _, permit = self._waiting.pop() if stalled else self._waiting.popleft()
            if not permit.cancelled():
                return permit.set_result(None)
        self._free_permits += 1
        for limit, start in self._reading.items():  # Nobody waits, so restore the full timeout.
            if not limit.expired():
                limit.reschedule(start + self._timeout)


class KeylessServiceLimiter(grpc.aio.ServerInterceptor):
    """Applies a `ReadLimiter` to each health and reflection method, as these need no API key."""

    def __init__(self, max_calls: int, timeout: float) -> None:
        self._max_calls, self._timeout = max_calls, timeout
        self._limiters: dict[str, ReadLimiter] = {}

    async def intercept_service(self, continuation: Any, details: grpc.HandlerCallDetails) -> Any:
        handler = await continuation(details)
        if not handler or details.method.startswith("/shardline."):
            return handler
        if details.method not in self._limiters:
            self._limiters[details.method] = ReadLimiter(self._max_calls, 4, 0.5, self._timeout)
        limiter = self._limiters[details.method]

        async def requests(context: Context) -> AsyncIterator[Any]:
            while (data := await limiter.read(context)) is not None:
                if len(data) > _MAX_KEYLESS_MESSAGE_BYTES:
                    reason = f"the message may have at most {_MAX_KEYLESS_MESSAGE_BYTES} bytes"
                    raise RequestError(ErrorKind.TOO_LARGE, reason)
                yield handler.request_deserializer(data)

        async def answer(_: object, context: Context) -> None:
            try:
                with limiter.call():
                    if handler.stream_stream:
                        async for reply in handler.stream_stream(requests(context), context):
                            await context.write(reply)
                    elif (request := await anext(requests(context), None)) is None:
                        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "no message came")
                    elif handler.unary_unary:
                        await context.write(await handler.unary_unary(request, context))
                    else:
                        await handler.unary_stream(request, context)
            except (RequestError, ConnectionAbortedError) as error:
                await abort(context, grpc.StatusCode.RESOURCE_EXHAUSTED, error)

        return grpc.stream_stream_rpc_method_handler(answer, None, handler.response_serializer)
