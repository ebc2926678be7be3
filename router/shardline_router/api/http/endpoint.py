"""What every call to an HTTP route goes through."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from shardline_router.api.auth import Keys, unauthenticated
from shardline_router.api.http.connection import SCOPE_KEY, Connection
from shardline_router.api.http.response import ErrorFormat, ResponseWriter
from shardline_router.api.options import ApiOptions
from shardline_router.core.errors import ErrorKind, RequestError, bugs_as_errors, drop_tracebacks
from shardline_router.core.parsing import parsed_bytes
from shardline_router.engine.models import Models
from shardline_router.runtime.workers import BYTES_PER_UNIT
from shardline_router.telemetry.calls import Call

STATUSES = {
    ErrorKind.INVALID: 400,
    ErrorKind.UNAUTHENTICATED: 401,
    ErrorKind.NOT_FOUND: 404,
    ErrorKind.CONFLICT: 409,
    ErrorKind.TOO_LARGE: 413,
    ErrorKind.OVERLOADED: 429,
    ErrorKind.FAILED: 500,
    ErrorKind.UNAVAILABLE: 503,
}
_SEND_BODY = "shardline.send_body"
_KEEP_ALIVE_CHECK_SECONDS = 7.5  # A stream is never silent for more than twice this.

Handler: TypeAlias = Callable[[bytes, ResponseWriter], Coroutine[None, None, None]]


def with_direct_bodies(app: ASGIApp) -> ASGIApp:
    """Lets response bodies bypass the middleware, which needs only headers but slows each token."""

    async def outermost(scope: Scope, receive: Receive, send: Send) -> None:
        scope[_SEND_BODY] = send
        await app(scope, receive, send)

    return outermost


@dataclass(frozen=True)
class Operation:
    """A route, and what the OpenAPI document says of it."""

    method: str
    path: str  # It may have parameters: `{id}`, or `{model:path}` if the value may have slashes.
    summary: str
    handle: Handler
    error_format: ErrorFormat
    body_schema: Any = None
    response_schema: Any = None
    event_schema: Any = None  # only if it can stream
    generates: bool = False  # whether it counts in the metrics of generation requests
    key: str | None = "API"  # the key that it requires: "API", "admin" or None
    query: Mapping[str, str] = field(default_factory=dict)  # describes each query parameter


class Endpoint:
    """The ASGI application of one route.

    It checks the key, reads the body within the call's allowance, and runs the handler until that
    returns, the client disconnects or the call is interrupted. A `RequestError` from any of these
    becomes the API's error response.
    """

    def __init__(
        self, operation: Operation, options: ApiOptions, keys: Keys, models: Models
    ) -> None:
        self._operation, self._keys, self._models = operation, keys, models
        self._max_bytes = options.max_request_bytes
        self._check_seconds = min(_KEEP_ALIVE_CHECK_SECONDS, options.idle_seconds / 4)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        operation, request = self._operation, Request(scope, receive)
        telemetry, connection = self._models.telemetry, scope[SCOPE_KEY]
        tenant = self._keys.tenant(request.headers, operation.key or "API")
        # Its result is the error that interrupts the call, or None if the client has gone.
        stopped: asyncio.Future[RequestError | None] = asyncio.get_running_loop().create_future()

        def stop(error: RequestError | None) -> None:
            if not stopped.done():
                stopped.set_result(error)

        # Left in the scope, it would form a reference cycle with it.
        send_body = scope.pop(_SEND_BODY)
        with contextlib.suppress(ConnectionAbortedError):
            try:
                with contextlib.ExitStack() as stack:
                    allowance = stack.enter_context(
                        self._models.memory_budget.allowance(stop, anonymous=not tenant)
                    )
                    route = f"{operation.method} {operation.path}"
                    call = Call(telemetry, route, request.headers, allowance)
                    if tenant and operation.key != "admin":
                        call.identify(tenant)
                    response = ResponseWriter(
                        request, send, send_body, connection, operation.error_format, call
                    )
                    if operation.method != "GET":
                        response.headers["x-request-id"] = call.id
                        stack.enter_context(
                            telemetry.reporting(
                                call,
                                operation.generates,
                                lambda e: response.error_format.describe(e)[1],
                            )
                        )
                    stack.enter_context(bugs_as_errors())
                    if operation.key and not tenant:
                        raise unauthenticated(operation.key)
                    await self._supervise(
                        self._answer(request, response, connection, stop), response, stopped
                    )
            except RequestError as error:
                drop_tracebacks(error)
                await response.error(error)

    async def _supervise(
        self,
        answering: Coroutine[None, None, None],
        response: ResponseWriter,
        stopped: "asyncio.Future[RequestError | None]",
    ) -> None:
        """Awaits the handler, sends keep-alives meanwhile, and cancels it if `stopped` resolves."""
        work = asyncio.create_task(answering)
        either: list[asyncio.Future[Any]] = [work, stopped]
        try:
            while True:
                await asyncio.wait(
                    either, timeout=self._check_seconds, return_when=asyncio.FIRST_COMPLETED
                )
                if work.done():
                    return work.result()
                if stopped.done():
                    raise stopped.result() or ConnectionAbortedError
                await response.keep_alive()
        finally:
            work.cancel()

    async def _answer(
        self,
        request: Request,
        response: ResponseWriter,
        connection: Connection,
        stop: Callable[[None], None],
    ) -> None:
        body = b""
        if self._operation.method == "POST":
            if connection.owner.nearly_full:
                raise RequestError(
                    ErrorKind.OVERLOADED,
                    "the server is full (--max-connections); try again shortly",
                )
            body = await self._read(request, response.call)

        async def watch_client() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            stop(None)

        watcher = asyncio.create_task(watch_client())
        try:
            await self._operation.handle(body, response)
        finally:
            watcher.cancel()

    async def _read(self, request: Request, call: Call) -> bytes:
        allowance, body = call.allowance, bytearray()
        self._check_size(int(request.headers.get("content-length", 0)))
        allowance.receiving = True
        try:
            async for chunk in request.stream():
                self._check_size(len(body) + len(chunk))
                allowance.reserve(len(chunk))
                body += chunk
            allowance.receiving = False
            call.request_bytes = len(body)
            # The estimate is quick. Capping its cost keeps it out of the queue for large work.
            cost = min(len(body) // BYTES_PER_UNIT, 10_000)
            allowance.reserve(await allowance.run(cost, lambda: parsed_bytes(body)))
            return bytes(body).removeprefix(b"\xef\xbb\xbf")
        except ClientDisconnect:
            raise ConnectionAbortedError from None
        finally:
            body.clear()  # An error's traceback would keep it alive until a garbage collection.

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise RequestError(
                ErrorKind.TOO_LARGE,
                f"the body may have at most {self._max_bytes} bytes (--payload-limit)",
            )
