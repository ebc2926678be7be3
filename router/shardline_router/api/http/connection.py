"""An HTTP connection that no client can hold for ever, or fill with more than a fixed amount.

uvicorn times only the pause between two requests: not the first one's arrival, a slow body, or a
reader that has stopped. It also keeps any number of headers and pipelined requests.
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
_SLICE = MAX_HEADER_BYTES // 4
_PROGRESS_BYTES = 64 << 10  # each such part of a body starts the timer again


class Owner(Protocol):
    read_turns: StreamWaker

    @property
    def crowded(self) -> bool:
        """Whether nearly every connection that may be open is being answered."""

    def forget(self, connection: "Connection") -> None: ...


class _ReadsInTurn(FlowControl):
    """Resumes reading only when its turn comes. Otherwise one pass of the event loop would read
    hundreds of megabytes from a crowd of senders, before the budget could refuse any of them."""

    def __init__(self, transport: asyncio.Transport, turns: StreamWaker) -> None:
        super().__init__(transport)
        self._turns = turns
        self._turn: asyncio.Future[None] | None = None

    def pause_reading(self) -> None:
        self._turn = None
        super().pause_reading()

    def resume_reading(self) -> None:
        if self.read_paused and not self._turn:
            self._turn = asyncio.get_running_loop().create_future()
            self._turn.add_done_callback(self._take_turn)
            self._turns.wake(self._turn)

    def _take_turn(self, turn: "asyncio.Future[None]") -> None:
        if turn is self._turn and not self._transport.is_closing():
            self._turn = None
            super().resume_reading()


class Connection(HttpToolsProtocol):
    def __init__(self, config: Config, state: ServerState, owner: Owner) -> None:
        super().__init__(config, state, {})
        self.owner, self.lost = owner, False
        self.waiting_since: float | None = self.loop.time()  # None while the next move is ours
        self._timer: asyncio.TimerHandle | None = None
        self._unanswered: list[RequestResponseCycle] = []
        # Since the last piece of a body, so trailers count too, and so do pipelined requests.
        self._header_bytes = self._header_count = 0
        self._body_bytes = 0  # since the timer started

    @property
    def idle(self) -> bool:
        """Whether closing it would lose neither a request nor a reply."""
        return not (self._unanswered or self.unsent)

    @property
    def unsent(self) -> bool:
        return bool(self.transport and not self.lost and self.transport.get_write_buffer_size())

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _ReadsInTurn(transport, self.owner.read_turns)
        self._review()

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = True
        for cycle in self._unanswered:  # uvicorn tells only the last of pipelined requests
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)
        self._stop_timer()
        self.owner.forget(self)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        for at in range(0, len(data), _SLICE):
            if self.transport.is_closing():
                return
            self._header_bytes += min(_SLICE, len(data) - at)
            try:
                self._parse(data[at : at + _SLICE])
            except httptools.HttpParserError:
                return self._refuse("Invalid HTTP request received.")
            if self._header_bytes >= MAX_HEADER_BYTES or self._header_count > MAX_HEADERS:
                self._refuse(f"Headers may have {MAX_HEADER_BYTES} bytes, in {MAX_HEADERS} lines.")
        # The rest of a refused request's body is thrown away, and must take turns too.
        if len(data) > HIGH_WATER_LIMIT and not self.flow.read_paused:
            self.flow.pause_reading()
            self.flow.resume_reading()

    def _parse(self, data: bytes) -> None:
        """An offer to change protocols, such as h2c, is declined by ignoring it. The parser stops
        at such an offer and skips the body, so it reads that request again without the offer."""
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
            self.transport.abort()  # a 400 would land in, or pass for, another request's reply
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
        self._review()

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
            self._review()

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade() or self._header_count > MAX_HEADERS:
            return
        if not self.pipeline:
            self._header_bytes = self._header_count = 0
        super().on_message_complete()
        self._review()

    def on_response_complete(self) -> None:
        self._unanswered.pop(0).body = bytearray()  # frees what a refused request had sent
        if len(self.pipeline) == 1:
            self._header_bytes = self._header_count = 0
        super().on_response_complete()
        self._review()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._review()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_timer()
        self._review()

    def _review(self) -> None:
        """The timer runs whenever the next move is the client's."""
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
