"""Accepts HTTP connections, up to --max-connections.

At the limit, a new connection replaces the one that has waited longest for its client, so idle
connections cannot lock anyone out.
"""

import asyncio
import contextlib
import logging
import math
import socket
import ssl

import uvicorn
from starlette.types import ASGIApp
from uvicorn.server import ServerState

from shardline_router.api.http.connection import Connection
from shardline_router.runtime.stream_waker import StreamWaker

_KEPT_FOR_HEALTH = 8  # POST calls may not use these last connections, so probes always get one.
# When choosing a connection to close, one with a call in progress counts as this much younger.
_IN_USE_SECONDS = 5
_PASSES_UNTIL_READ = 4  # event loop passes from accepting a connection to reading its request
# Limits the kernel's send queue. With megabytes in it, a slow reader would look like a stalled one.
_UNSENT_BYTES = 64 << 10
_TCP_NOTSENT_LOWAT = 25  # conda's Python is built against old headers, and lacks this constant.

log = logging.getLogger(__name__)


class HttpServer:
    def __init__(
        self,
        app: ASGIApp,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
        idle_seconds: float,
        max_connections: int,
    ) -> None:
        self._config = uvicorn.Config(
            app, lifespan="off", log_config=None, log_level="error", access_log=False,
            server_header=False, ws="none", timeout_keep_alive=math.ceil(idle_seconds),
        )  # fmt: skip
        self._config.load()
        self._listener, self._tls, self._max_connections = listener, tls, max_connections
        self._state, self._loop = ServerState(), asyncio.get_running_loop()
        self._open: dict[Connection, asyncio.Task[None]] = {}  # with the task that opens it
        self._accepts_per_pass = min(32, max_connections // 8)
        self.read_waker = StreamWaker()

    def start(self) -> None:
        if self._listener.fileno() >= 0:
            self._listener.setblocking(False)
            self._loop.add_reader(self._listener, self._accept)

    async def stop(self, seconds: float) -> None:
        """Closes the port, after giving clients `seconds` to read the responses."""
        self._loop.remove_reader(self._listener)
        self._listener.close()
        deadline = self._loop.time() + seconds
        while self._loop.time() < deadline and not all(c.idle for c in self._open):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        for connection in list(self._open):
            self._close(connection)

    @property
    def nearly_full(self) -> bool:
        allowed = self._max_connections - _KEPT_FOR_HEALTH
        return len(self._open) > allowed and (
            sum(connection.waiting_since is None for connection in self._open) > allowed
        )

    def forget(self, connection: Connection) -> None:
        self._open.pop(connection, None)

    def _accept(self) -> None:
        for _ in range(self._accepts_per_pass):
            try:
                client, _ = self._listener.accept()
            except BlockingIOError:
                return
            except OSError:  # It may be out of file descriptors, so retrying at once would spin.
                self._loop.remove_reader(self._listener)
                self._loop.call_later(0.1, self.start)
                return
            if len(self._open) < self._max_connections or self._close_longest_waiting():
                connection = Connection(self._config, self._state, self)
                self._open[connection] = self._loop.create_task(self._connect(connection, client))
            else:
                client.close()

    async def _connect(self, connection: Connection, client: socket.socket) -> None:
        handshake_seconds = self._config.timeout_keep_alive if self._tls else None
        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with contextlib.suppress(OSError):  # some sandboxes lack it
                client.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
            await self._loop.connect_accepted_socket(
                lambda: connection, client, ssl=self._tls, ssl_handshake_timeout=handshake_seconds
            )
        except Exception as error:
            if not isinstance(error, OSError):  # A failed TLS handshake is not worth logging.
                log.exception("a connection could not be opened")
            self.forget(connection)

    def _close_longest_waiting(self) -> bool:
        # The newest are closed last. They may still be unread, and a burst would evict itself.
        first_new = len(self._open) - _PASSES_UNTIL_READ * self._accepts_per_pass
        waiting = {
            connection: (index >= first_new, since + (0 if connection.idle else _IN_USE_SECONDS))
            for index, connection in enumerate(self._open)
            if (since := connection.waiting_since) is not None
        }
        if waiting:
            self._close(min(waiting, key=waiting.__getitem__))
        return bool(waiting)

    def _close(self, connection: Connection) -> None:
        self._open.pop(connection).cancel()  # This ends a TLS handshake in progress.
        if connection.transport:
            connection.transport.abort()
