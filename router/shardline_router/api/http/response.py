"""Writes an HTTP response, no faster than the client reads it."""

import asyncio
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic_core import to_json
from starlette.requests import Request
from starlette.types import Send

from shardline_router.api.http.connection import Connection
from shardline_router.core.errors import RequestError
from shardline_router.telemetry.calls import Call

_STATUS_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    # An error has its own estimate. On a new connection, a retry may reach another router.
    503: {"retry-after": "1", "connection": "close"},
}
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
_WRITE_BYTES = 64 << 10


class NamedEvent(NamedTuple):
    """A server-sent event with an `event:` line."""

    name: str
    data: bytes | dict[str, Any]


@dataclass(frozen=True)
class ErrorFormat:
    """How one API reports errors."""

    name: str
    describe: Callable[[RequestError], tuple[object, int]]  # returns the body and the status
    error_schema: Any
    last_events: tuple[bytes, ...] = ()  # sent after an error in a stream
    refuses_in_stream: bool = False  # whether an error is an event even before the stream begins
    event_name: str | None = None  # the name of an error's event, if the API names its events

    def events(self, error: RequestError) -> list[Any]:
        """The events that end a stream with this error."""
        body = _encoded(self.describe(error)[0])
        return [NamedEvent(self.event_name, body) if self.event_name else body, *self.last_events]


class ResponseWriter:
    """Sends one call's response: either one JSON document, or a stream of server-sent events.

    Writing raises ConnectionAbortedError once the client has gone.
    """

    def __init__(
        self,
        request: Request,
        send: Send,
        send_body: Send,
        connection: Connection,
        error_format: ErrorFormat,
        call: Call,
    ) -> None:
        self._send, self._send_body, self._connection = send, send_body, connection
        self.error_format, self.call = error_format, call
        self._request = request
        # A handler replaces this if its error events depend on what the stream has sent.
        self.error_events: Callable[[RequestError], Iterable[Any]] = error_format.events
        self.headers: dict[str, str] = {}
        self.stream = False  # Set by a handler that will stream, to enable keep-alive comments.
        self._started = self._streaming = self._mid_document = self._wrote_recently = False

    @property
    def path_params(self) -> Mapping[str, str]:
        return self._request.path_params

    @property
    def query_params(self) -> Mapping[str, str]:
        return self._request.query_params

    async def json(self, document: object, status: int = 200) -> None:
        """Bytes are sent as they are, and None gives an empty body."""
        body = b"" if document is None else _encoded(document)
        self.call.allowance.charge(max(0, len(body) - self.call.allowance.held))
        kind = {"content-type": "application/json"} if body else {}
        await self._start(status, kind | {"content-length": str(len(body))})
        await self._write(body, last=True)

    async def events(self, documents: Iterable[Any], last: bool = False) -> None:
        """Sends each document as one event, which may be a `NamedEvent`. Bytes are JSON already."""
        await self._start_stream()
        lines: list[bytes] = []
        size = 0
        for document in documents:
            if type(document) is NamedEvent:
                start, document = b"event: %b\ndata: " % document.name.encode(), document.data
            else:
                start = b"data: "
            data = document if isinstance(document, bytes) else to_json(document)
            length = len(start) + len(data) + 2
            # Writes end between events where possible, so that an error event can follow any write.
            if lines and size + length > _WRITE_BYTES:
                await self._write(b"".join(lines), last=False)
                lines, size = [], 0
            lines += start, data, b"\n\n"
            size += length
        await self._write(b"".join(lines), last)

    async def keep_alive(self) -> None:
        """Sends a comment if a stream has sent nothing since the last call. It never waits."""
        silent = self.stream and not (self._wrote_recently or self._mid_document)
        if silent and not self._connection.flow.write_paused:
            await self._start_stream()
            await self._write(b": keep-alive\n\n", last=False)
        self._wrote_recently = False

    async def error(self, error: RequestError) -> None:
        body, status = self.error_format.describe(error)
        if (seconds := error.retry_seconds) is not None:
            self.headers["retry-after"] = str(math.ceil(seconds))
        # A proxy tries another router on a 503, but cannot see an error inside a stream.
        as_event = self.stream and self.error_format.refuses_in_stream and status != 503
        if self._mid_document or (self._started and not self._streaming):
            self._connection.transport.abort()  # No error can follow half a JSON document.
        elif self._streaming or as_event:
            await self.events(self.error_events(error), last=True)
        else:
            await self.json(body, status)

    async def _start_stream(self) -> None:
        if not self._streaming:
            await self._start(200, _STREAM_HEADERS)
            self._streaming = True

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        headers = headers | _STATUS_HEADERS.get(status, {}) | self.headers
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})
        self._started = True

    async def _write(self, data: bytes, last: bool) -> None:
        """Writes in slices. Each waits for the client to read, which restarts the idle timer."""
        allowance, self._wrote_recently = self.call.allowance, True
        allowance.sending = True
        for at in range(0, len(data) or 1, _WRITE_BYTES):
            if at:
                await asyncio.sleep(0)
            more = at + _WRITE_BYTES < len(data)
            body = data[at : at + _WRITE_BYTES]
            await self._send_body(
                {"type": "http.response.body", "body": body, "more_body": more or not last}
            )
            self._mid_document = more
            if self._connection.lost:
                raise ConnectionAbortedError
        allowance.sending = False


def _encoded(document: object) -> bytes:
    return document if isinstance(document, bytes) else to_json(document)
