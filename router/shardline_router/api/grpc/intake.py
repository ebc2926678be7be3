"""Bounds what gRPC holds for calls whose messages have not arrived.

gRPC buffers a message until all of it is there, and does not say how large it will be. So only a
few are read at once; flow control holds the others back with their senders.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import Any, TypeAlias

import grpc

from shardline_router.core.errors import ErrorKind, RequestError

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_SMALL_MESSAGE_BYTES = 4096
_ERROR_BYTES = 2000  # escaped, it must fit the 8 KiB that clients allow a trailer


async def abort(context: Context, code: grpc.StatusCode, error: Exception) -> None:
    # gRPC keeps the error until a garbage collection, and its frames hold the caller's message.
    error.__traceback__ = error.__context__ = None
    await context.abort(code, str(error).encode()[:_ERROR_BYTES].decode(errors="ignore"))


class Intake:
    """While others wait for a turn, a read is given only `patience` seconds, not `timeout`."""

    def __init__(self, max_calls: int, at_once: int, patience: float, timeout: float) -> None:
        self._max_calls, self._patience, self._timeout = max_calls, patience, timeout
        self._calls, self._free_turns = 0, at_once
        self._reading: dict[asyncio.Timeout, float] = {}  # with when each began
        self._waiting: deque[tuple[float, asyncio.Future[None]]] = deque()
        self._loop = asyncio.get_running_loop()

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        if self._calls >= self._max_calls:
            raise RequestError(
                ErrorKind.OVERLOADED,
                f"{self._max_calls} calls are open (--max-connections); try again shortly",
            )
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1

    async def read(self, context: Context) -> bytes | None:
        """None if the caller has no more to send."""
        await self._take_turn()
        start = self._loop.time()
        try:
            seconds = min(self._patience, self._timeout) if self._waiting else self._timeout
            async with asyncio.timeout(seconds) as limit:
                self._reading[limit] = start
                try:
                    data = await context.read()
                finally:
                    del self._reading[limit]
        except TimeoutError:
            if self._loop.time() - start > self._timeout - 0.01:
                raise ConnectionAbortedError("no message came (--idle-timeout)") from None
            reason = f"the message took over {self._patience:g} s while others waited; try again"
            raise RequestError(ErrorKind.OVERLOADED, reason) from None
        finally:
            self._pass_turn_on()
        return data if isinstance(data, bytes) else None

    async def _take_turn(self) -> None:
        if self._free_turns:
            self._free_turns -= 1
            return
        if not self._waiting:
            for limit, start in self._reading.items():
                if not limit.expired():
                    limit.reschedule(start + min(self._patience, self._timeout))
        turn = self._loop.create_future()
        self._waiting.append(entry := (self._loop.time(), turn))
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._pass_turn_on()
            elif entry in self._waiting:
                self._waiting.remove(entry)
            raise

    def _pass_turn_on(self) -> None:
        while self._waiting:
            # A queue this slow is full of stalled senders, so a newcomer should not join its end.
            stalled = self._loop.time() - self._waiting[0][0] > self._patience / 2
            _, turn = self._waiting.pop() if stalled else self._waiting.popleft()
            if not turn.cancelled():
                return turn.set_result(None)
        self._free_turns += 1
        for limit, start in self._reading.items():  # nobody waits any more
            if not limit.expired():
                limit.reschedule(start + self._timeout)


class OpenServices(grpc.aio.ServerInterceptor):
    """Puts health and reflection, which need no key, behind an intake for each method."""

    def __init__(self, max_calls: int, timeout: float) -> None:
        self._max_calls, self._timeout = max_calls, timeout
        self._intakes: dict[str, Intake] = {}

    async def intercept_service(self, continuation: Any, details: grpc.HandlerCallDetails) -> Any:
        handler = await continuation(details)
        if not handler or details.method.startswith("/shardline."):
            return handler
        if details.method not in self._intakes:
            self._intakes[details.method] = Intake(self._max_calls, 4, 0.5, self._timeout)
        intake = self._intakes[details.method]

        async def requests(context: Context) -> AsyncIterator[Any]:
            while (data := await intake.read(context)) is not None:
                if len(data) > _SMALL_MESSAGE_BYTES:
                    reason = f"the message may have at most {_SMALL_MESSAGE_BYTES} bytes"
                    raise RequestError(ErrorKind.TOO_LARGE, reason)
                yield handler.request_deserializer(data)

        async def answer(_: object, context: Context) -> None:
            try:
                with intake.call():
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
