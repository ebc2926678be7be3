"""What all HTTP routes share."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from shardline_router.api.options import ApiOptions, check_key
from shardline_router.errors import Kind, RequestError
from shardline_router.telemetry.calls import Call, Telemetry

STATUSES = {
    Kind.INVALID: 400,
    Kind.UNAUTHENTICATED: 401,
    Kind.NOT_FOUND: 404,
    Kind.CONFLICT: 409,
    Kind.TOO_LARGE: 413,
    Kind.OVERLOADED: 429,
    Kind.FAILED: 500,
    Kind.UNAVAILABLE: 503,
}
_STATUS_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
_SEND_BODY = "shardline.send_body"


def with_direct_bodies(app: ASGIApp) -> ASGIApp:
    """Lets a Reply's body skip the middleware, which reads only headers but slows every token."""

    async def outermost(scope: Scope, receive: Receive, send: Send) -> None:
        scope[_SEND_BODY] = send
        await app(scope, receive, send)

    return outermost


class Reply:
    """Either one JSON document, or a stream of server-sent events."""

    call: Call  # only for a POST

    def __init__(self, send: Send, send_body: Send, on_error: "ErrorHandler") -> None:
        self._send, self._send_body, self.on_error = send, send_body, on_error
        self.headers: dict[str, str] = {}
        self.streaming = False

    async def json(self, document: object, status: int = 200) -> None:
        """None gives an empty body."""
        body = b"" if document is None else to_json(document)
        kind = {"content-type": "application/json"} if body else {}
        await self._start(status, kind | {"content-length": str(len(body))})
        await self._send_body({"type": "http.response.body", "body": body})

    async def events(self, documents: Iterable[Any], last: bool = False) -> None:
        """Sends each as JSON, or if it is bytes as it is."""
        if not self.streaming:
            self.streaming = True
            await self._start(200, _STREAM_HEADERS)
        lines: list[bytes] = []
        for own in documents:
            lines += b"data: ", own if isinstance(own, bytes) else to_json(own), b"\n\n"
        body = b"".join(lines)
        await self._send_body({"type": "http.response.body", "body": body, "more_body": not last})

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        headers = headers | _STATUS_HEADERS.get(status, {}) | self.headers
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})


Handler: TypeAlias = Callable[[bytes, Reply], Coroutine[None, None, None]]
ErrorHandler: TypeAlias = Callable[[RequestError, Reply], Awaitable[None]]


@dataclass(frozen=True)
class Dialect:
    """How one API reports errors."""

    name: str
    send_error: ErrorHandler
    error_shape: Any


@dataclass(frozen=True)
class Operation:
    """A route, and what the OpenAPI document says of it."""

    method: str
    path: str
    summary: str
    handle: Handler
    dialect: Dialect
    body: Any = None
    reply: Any = None
    event: Any = None  # if it can stream
    generates: bool = False
    key: str | None = "API"  # or "admin"; None leaves it open


class Endpoint:
    """Checks the key, reads a bounded body, and cancels the handler if the client goes away."""

    def __init__(
        self,
        operation: Operation,
        options: ApiOptions,
        keys: Mapping[str, bytes],
        telemetry: Telemetry,
    ) -> None:
        self._operation, self._keys, self._telemetry = operation, keys, telemetry
        self._most = options.max_request_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        operation, request = self._operation, Request(scope, receive)
        reply = Reply(send, scope[_SEND_BODY], operation.dialect.send_error)
        try:
            with contextlib.ExitStack() as stack:
                if operation.method == "POST":
                    route = f"POST {operation.path}"
                    call = self._telemetry.call(route, request.headers, operation.generates)
                    reply.call = stack.enter_context(call)
                    reply.headers["x-request-id"] = reply.call.id
                if operation.key:
                    header = request.headers.get("authorization", "")
                    check_key(header, self._keys[operation.key], operation.key)
                await self._race(operation.handle(await self._read(request), reply), receive)
        except RequestError as error:
            await reply.on_error(error, reply)
        except ConnectionAbortedError:
            pass

    async def _race(self, handling: Coroutine[None, None, None], receive: Receive) -> None:
        work, gone = asyncio.create_task(handling), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ConnectionAbortedError
            work.result()
        finally:
            work.cancel()
            gone.cancel()

    async def _read(self, request: Request) -> bytes:
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > self._most:
                    raise RequestError(
                        Kind.TOO_LARGE,
                        f"the body may have at most {self._most} bytes (--payload-limit)",
                    )
        except ClientDisconnect:
            raise ConnectionAbortedError from None
        return bytes(body).removeprefix(b"\xef\xbb\xbf")
