"""An HTTP connection with limits on the time and the memory that a client can make it use.

uvicorn's only timeout is for the pause between two requests. It does not cover the first request,
a slow body or a client that stops reading. It also keeps any number of headers and pipelined
requests.
"""

import asyncio
from typing import Any, Protocol

import httptools
from uvicorn import Config
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT, FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from shardline_router.core.limits import MAX_HEADER_BYTES, MAX_HEADERS, MAX_PIPELINED_REQUESTS
from shardline_router.runtime.stream_waker import StreamWaker

SCOPE_KEY = "shardline.connection"
_PARSE_SLICE_BYTES = MAX_HEADER_BYTES // 4  # The header limits are checked after each slice.
_PROGRESS_BYTES = 64 << 10  # Receiving this much of a body restarts the idle timer.


class Owner(Protocol):
    """What a connection needs from `HttpServer`."""

    read_waker: StreamWaker

    @property
    def nearly_full(self) -> bool:
        """Whether the connections that are being answered nearly reach --max-connections."""

    def forget(self, connection: "Connection") -> None: ...


class _PacedReads(FlowControl):
    """Lets only a few connections resume reading in each pass of the event loop.

    Otherwise one pass could read hundreds of megabytes from many senders, before the memory budget
    could refuse any of them.
    """

    def __init__(self, transport: asyncio.Transport, waker: StreamWaker) -> None:
        super().__init__(transport)
        self._waker = waker
        self._wakeup: asyncio.Future[None] | None = None

    def pause_reading(self) -> None:
        self._wakeup = None
        super().pause_reading()

    def resume_reading(self) -> None:
        if self.read_paused and not self._wakeup:
            self._wakeup = asyncio.get_running_loop().create_future()
            self._wakeup.add_done_callback(self._on_wakeup)
            self._waker.wake(self._wakeup)

    def _on_wakeup(self, wakeup: "asyncio.Future[None]") -> None:
        if wakeup is self._wakeup and not self._transport.is_closing():
            self._wakeup = None
            super().resume_reading()


class Connection(HttpToolsProtocol):
    """uvicorn's protocol, aborted if it waits for its client for longer than --idle-timeout."""

    def __init__(self, config: Config, state: ServerState, owner: Owner) -> None:
        super().__init__(config, state, {})
        self.owner, self.lost = owner, False
        self.waiting_since: float | None = self.loop.time()  # None unless it waits for the client
        self._timer: asyncio.TimerHandle | None = None
        self._unanswered: list[RequestResponseCycle] = []
        # These count from the last body bytes, so they include trailers and pipelined requests.
        self._header_bytes = self._header_count = 0
        self._body_bytes = 0  # since the timer started

    @property
    def idle(self) -> bool:
        """Whether closing it would lose neither a request nor a response."""
        return not (self._unanswered or self.unsent)

    @property
    def unsent(self) -> bool:
        return bool(self.transport and not self.lost and self.transport.get_write_buffer_size())

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _PacedReads(transport, self.owner.read_waker)
        self._update_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = True
        for cycle in self._unanswered:  # uvicorn notifies only the last pipelined request.
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)
        self._stop_timer()
        self.owner.forget(self)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        for at in range(0, len(data), _PARSE_SLICE_BYTES):
            if self.transport.is_closing():
                return
            self._header_bytes += min(_PARSE_SLICE_BYTES, len(data) - at)
            try:
                self._parse(data[at : at + _PARSE_SLICE_BYTES])
            except httptools.HttpParserError:
                return self._refuse("Invalid HTTP request received.")
            if self._header_bytes >= MAX_HEADER_BYTES or self._header_count > MAX_HEADERS:
                self._refuse(f"Headers may have {MAX_HEADER_BYTES} bytes, in {MAX_HEADERS} lines.")
        # uvicorn discards the rest of a refused body without pausing, so pace those reads here.
        if len(data) > HIGH_WATER_LIMIT and not self.flow.read_paused:
            self.flow.pause_reading()
            self.flow.resume_reading()

    def _parse(self, data: bytes) -> None:
        """Parses the data, ignoring any `upgrade` header, such as an offer of h2c.

        httptools stops at that header and skips the body, so the request is reparsed without it.
        """
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                method, version = self.parser.get_method(), self.parser.get_http_version()
                if method == b"CONNECT":
                    raise httptools.HttpParserError from None
                lines = [b"%s %s HTTP/%s" % (method, self.url, version.encode())]
                lines += [b": ".join(header) for header in self.headers if header[0] != b"upgrade"]
                data = b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
                self._header_count -= len(self.headers)
                self.parser = httptools.HttpRequestParser(self)

    def _refuse(self, reason: str) -> None:
        if self.pipeline or any(cycle.response_started for cycle in self._unanswered):
            self.transport.abort()  # A 400 would corrupt, or be taken for, another response.
        else:
            self.send_400_response(reason)

    def on_message_begin(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            raise httptools.HttpParserError
        super().on_message_begin()
        scope: Any = self.scope
        scope[SCOPE_KEY] = self
        if not self.flow.write_paused:
            self._stop_timer()
        self._update_timer()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_count += 1
        if self._header_count <= MAX_HEADERS:
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if not (self.parser.should_upgrade() or self._header_count > MAX_HEADERS):
            super().on_headers_complete()
            self._unanswered.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        if self._header_count > MAX_HEADERS:
            return
        super().on_body(body)
        if not self.pipeline:
            self._header_bytes = 0
        self._body_bytes += len(body)
        if self._body_bytes >= _PROGRESS_BYTES and not self.cycle.response_complete:
            self._stop_timer()
            self._update_timer()

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade() or self._header_count > MAX_HEADERS:
            return
        if not self.pipeline:
            self._header_bytes = self._header_count = 0
        super().on_message_complete()
        self._update_timer()

    def on_response_complete(self) -> None:
        self._unanswered.pop(0).body = bytearray()  # frees what a refused request had sent
        if len(self.pipeline) == 1:
            self._header_bytes = self._header_count = 0
        super().on_response_complete()
        self._update_timer()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._update_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_timer()
        self._update_timer()

    def _update_timer(self) -> None:
        """Runs the idle timer exactly while the connection waits for the client to send or read."""
        current = self._unanswered[0] if self._unanswered else None
        if current and not (current.more_body or self.flow.write_paused):
            self._stop_timer()
        elif self._timer is None and not self.lost:
            self._timer = self.loop.call_later(self.timeout_keep_alive, self.transport.abort)
            self.waiting_since, self._body_bytes = self.loop.time(), 0

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.waiting_since = None
