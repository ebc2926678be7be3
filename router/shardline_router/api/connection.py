"""An HTTP connection that no client can hold for ever. uvicorn times only the pause between two
requests: not the first one's arrival, a slow body, or a reader that has stopped."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from shardline_router.limits import MAX_HEADER_BYTES

_SLICE = MAX_HEADER_BYTES // 4


class Connection(HttpToolsProtocol):
    _timer: asyncio.TimerHandle | None = None
    _header_bytes = 0  # since the last piece of a body, so trailers count too

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._review()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_timer()

    def data_received(self, data: bytes) -> None:
        for at in range(0, len(data), _SLICE):
            if self.transport.is_closing():
                return
            self._header_bytes += min(_SLICE, len(data) - at)
            super().data_received(data[at : at + _SLICE])
            if self._header_bytes >= MAX_HEADER_BYTES:
                self.send_400_response(f"Headers may have {MAX_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if not self.flow.write_paused:
            self._stop_timer()
        self._review()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()
        self._review()

    def on_response_complete(self) -> None:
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
        cycle = self.cycle
        if cycle and not (cycle.response_complete or cycle.more_body or self.flow.write_paused):
            self._stop_timer()
        elif self._timer is None:
            self._timer = self.loop.call_later(self.timeout_keep_alive, self.transport.abort)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
