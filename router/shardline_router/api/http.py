"""What all HTTP routes share."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeAlias

from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from shardline_router.errors import Kind, RequestError
from shardline_router.limits import MAX_REQUEST_BYTES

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


class Reply:
    """Either one JSON document, or a stream of server-sent events."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.streaming = False

    async def json(self, document: object, status: int = 200) -> None:
        body = to_json(document)
        headers = {"content-type": "application/json", "content-length": str(len(body))}
        await self._start(status, headers | ({"retry-after": "1"} if status in (429, 503) else {}))
        await self._send({"type": "http.response.body", "body": body})

    async def events(self, documents: list[Any], last: bool = False) -> None:
        """Sends each as JSON, or if it is bytes as it is."""
        if not self.streaming:
            self.streaming = True
            await self._start(
                200,
                {
                    "content-type": "text/event-stream",
                    "cache-control": "no-cache",
                    "x-accel-buffering": "no",
                },
            )
        lines = [b"data: %b\n\n" % (d if isinstance(d, bytes) else to_json(d)) for d in documents]
        await self._send(
            {"type": "http.response.body", "body": b"".join(lines), "more_body": not last}
        )

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})


Handler: TypeAlias = Callable[[bytes, Reply], Coroutine[None, None, None]]
ErrorHandler: TypeAlias = Callable[[RequestError, Reply], Awaitable[None]]


class Endpoint:
    """Reads a bounded body, and cancels the handler as soon as the client goes away."""

    def __init__(
        self,
        handle: Handler,
        on_error: ErrorHandler,
        authenticate: Callable[[str], None] | None = None,
    ) -> None:
        self._handle, self._on_error, self._authenticate = handle, on_error, authenticate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = Reply(send)
        try:
            request = Request(scope, receive)
            if self._authenticate:
                self._authenticate(request.headers.get("authorization", ""))
            body = await _read_body(request)
            work = asyncio.create_task(self._handle(body, reply))
            gone = asyncio.ensure_future(receive())
            try:
                await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
                if work.done():
                    work.result()
            finally:
                work.cancel()
                gone.cancel()
        except RequestError as error:
            await self._on_error(error, reply)
        except ClientDisconnect:
            pass


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            raise RequestError(
                Kind.TOO_LARGE, f"the body may have at most {MAX_REQUEST_BYTES} bytes"
            )
    return bytes(body).removeprefix(b"\xef\xbb\xbf")
