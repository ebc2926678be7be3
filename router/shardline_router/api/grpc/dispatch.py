"""What every gRPC call goes through: the key check, its allowance, telemetry, reads and writes."""

import asyncio
import contextlib
import functools
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError, Message

from shardline_router.api.auth import Keys, unauthenticated
from shardline_router.api.grpc.read_limiter import ReadLimiter
from shardline_router.api.grpc.stalled import StalledWrites
from shardline_router.api.grpc.status import CODES, Context, abort
from shardline_router.api.options import ApiOptions
from shardline_router.core.errors import ErrorKind, RequestError, bugs_as_errors
from shardline_router.core.parsing import parsed_message_bytes
from shardline_router.engine.models import Models
from shardline_router.runtime.workers import BYTES_PER_UNIT
from shardline_router.telemetry.calls import Call

Responses: TypeAlias = AsyncGenerator[list[bytes], None]  # yields batches of serialized messages

_MAX_READS, _BUSY_READ_SECONDS = 16, 2.0


@dataclass(frozen=True)
class Rpc:
    """One method of a service, and its handler."""

    name: str  # such as "Generation/Info"
    request_type: type[Message]
    handle: Callable[[Any, Call], Responses]
    generates: bool = False  # whether it counts in the metrics of generation requests
    logged: bool = True
    key: str = "API"  # the key that it requires: "API" or "admin"


class Dispatcher:
    """Serves every RPC as a two-way stream of bytes, which looks the same on the wire.

    With a typed handler, gRPC would parse a message before its key is checked, and would wait
    forever for a slow client.
    """

    def __init__(self, models: Models, options: ApiOptions, keys: Keys) -> None:
        self._models, self._keys, self._idle_seconds = models, keys, options.idle_seconds
        self._read_limiter = ReadLimiter(
            options.max_connections, _MAX_READS, _BUSY_READ_SECONDS, options.idle_seconds
        )
        self.stalled = StalledWrites(models.memory_budget.capacity // 6)

    def handlers(self, rpcs: Iterable[Rpc]) -> list[grpc.GenericRpcHandler]:
        services: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for rpc in rpcs:
            service, method = f"shardline.v1.{rpc.name}".split("/")
            serve = functools.partial(self._serve, rpc)
            services[service][method] = grpc.stream_stream_rpc_method_handler(serve)
        return [grpc.method_handlers_generic_handler(*entry) for entry in services.items()]

    async def _serve(self, rpc: Rpc, _: object, context: Context) -> None:
        try:
            await _MessageWriter(context, self._idle_seconds, self.stalled).run(
                lambda writer: self._answer(rpc, context, writer)
            )
        except RequestError as error:
            await abort(context, CODES[error.kind], error)
        except ConnectionAbortedError as error:
            await abort(context, grpc.StatusCode.CANCELLED, error)

    async def _answer(self, rpc: Rpc, context: Context, writer: "_MessageWriter") -> Responses:
        telemetry = self._models.telemetry
        headers = {name: str(value) for name, value in context.invocation_metadata() or ()}
        with contextlib.ExitStack() as stack:
            allowance = stack.enter_context(self._models.memory_budget.allowance(writer.interrupt))
            call = Call(telemetry, f"shardline.v1.{rpc.name}", headers, allowance)
            tenant = self._keys.tenant(headers, rpc.key)
            if tenant and rpc.key != "admin":
                call.identify(tenant)
            if rpc.logged:
                context.set_trailing_metadata((("x-request-id", call.id),))
                stack.enter_context(
                    telemetry.reporting(call, rpc.generates, lambda e: CODES[e.kind].name)
                )
            stack.enter_context(bugs_as_errors())
            if not tenant:
                raise unauthenticated(rpc.key)
            stack.enter_context(self._read_limiter.call())
            try:
                request = await self._read(rpc, context, call)
                async with contextlib.aclosing(rpc.handle(request, call)) as responses:
                    async for messages in responses:
                        allowance.sending = True
                        yield messages
                        allowance.sending = False
            except asyncio.CancelledError:
                raise writer.interruption() from None

    async def _read(self, rpc: Rpc, context: Context, call: Call) -> Message:
        allowance = call.allowance
        allowance.receiving = True
        data = await self._read_limiter.read(context)
        allowance.receiving = False
        if data is None:
            raise RequestError(ErrorKind.INVALID, "the call has no message")
        call.request_bytes = len(data)
        allowance.reserve(len(data))
        cost, kind = len(data) // BYTES_PER_UNIT, rpc.request_type
        try:
            allowance.reserve(await allowance.run(cost, lambda: parsed_message_bytes(data, kind)))
            return await allowance.run(cost, lambda: kind.FromString(data))
        except DecodeError as error:
            raise RequestError(ErrorKind.INVALID, f"the message is not valid: {error}") from None


class _MessageWriter:
    """Writes a call's messages, and ends the call if it is interrupted or its client stops reading.

    A gRPC write cannot be cancelled. If one is blocked, a separate task unwinds the handler to free
    its resources, and the client gets the status only if it resumes reading.
    """

    def __init__(self, context: Context, idle_seconds: float, stalled: StalledWrites) -> None:
        self._context, self._idle_seconds, self._stalled = context, idle_seconds, stalled
        self._loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task
        self._task = task
        self._error: Exception | None = None
        self._messages: list[bytes] = []  # the batch that is being written
        self._deadline = 0.0  # the deadline of the current write, in loop time
        self._unwinding: asyncio.Task[None] | None = None

    async def run(self, answer: Callable[["_MessageWriter"], Responses]) -> None:
        self._responses = answer(self)
        # One timer watches all the writes, as setting one for each would slow every token.
        self._timer = self._loop.call_later(self._idle_seconds, self._watch)
        try:
            async for messages in self._responses:
                self._messages = messages
                for message in messages:
                    # Progress within a message is invisible, so each MiB gets another timeout.
                    seconds = self._idle_seconds * (1 + (len(message) >> 20))
                    self._deadline = self._loop.time() + seconds
                    await self._context.write(message)
                    if self._error:
                        raise self._error
                self._messages = []
        finally:
            self._timer.cancel()
            self._stalled.discard(self)
            self._error = self._error or ConnectionAbortedError()
            if not self._unwinding:
                await self._responses.aclose()

    def interrupt(self, error: Exception) -> None:
        if self._error:
            return
        self._error = error
        if self._messages:
            self._unwinding = self._loop.create_task(self._unwind(error))
            self._stalled.add(self, self._context.peer(), sum(map(len, self._messages)))
        else:
            self._task.cancel()

    def interruption(self) -> BaseException:
        """The error to raise for a CancelledError: the interruption's, if that caused it."""
        if self._error and self._task.uncancel() == 0:
            return self._error
        return asyncio.CancelledError()

    async def _unwind(self, error: Exception) -> None:
        with contextlib.suppress(type(error)):
            await self._responses.athrow(error)

    def _watch(self) -> None:
        if self._messages and self._deadline <= self._loop.time():
            self.interrupt(ConnectionAbortedError("the reply was not read (--idle-timeout)"))
        else:
            deadline = self._deadline if self._messages else self._loop.time() + self._idle_seconds
            self._timer = self._loop.call_at(deadline, self._watch)
