"""Limits the memory that gRPC holds for clients that have stopped reading.

A call cannot be ended while one of its writes waits for the reader; gRPC keeps the message until
the client reads again or disconnects. The only way to free it is to close the whole connection.
That may carry other calls, so it is done only when such messages add up.
"""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from shardline_proto.link import Address

_BYTES_PER_CALL = 256 << 10  # Added to each write's size, which also limits their number.


class StalledWrites:
    """Counts the blocked writes of ended calls, and disconnects the oldest above `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._writes: dict[object, tuple[str, int]] = {}  # the peer and the size, oldest first
        self.port = 0  # the server's, once it is bound

    def add(self, key: object, peer: str, size: int) -> None:
        self._writes[key] = peer, size + _BYTES_PER_CALL
        while sum(size for _, size in self._writes.values()) > self._max_bytes:
            oldest, _ = next(iter(self._writes.values()))
            self._disconnect(Address.parse(unquote(oldest).partition(":")[2]))
            self._writes = {key: write for key, write in self._writes.items() if write[0] != oldest}

    def discard(self, key: object) -> None:
        self._writes.pop(key, None)

    def _disconnect(self, peer: Address) -> None:
        """gRPC has no call for this, so its socket is found among the process's files."""
        for connection in _sockets():
            with contextlib.suppress(OSError, ValueError):
                (host, port, *_), (_, local_port, *_) = (
                    connection.getpeername(),
                    connection.getsockname(),
                )
                found = Address(host.removeprefix("::ffff:"), port)
                if found == peer and local_port == self.port:
                    connection.shutdown(socket.SHUT_RDWR)


def _sockets() -> Iterator[socket.socket]:
    for file in Path("/dev/fd").iterdir():
        try:
            borrowed = socket.socket(fileno=int(file.name))
        except OSError:
            continue
        try:
            yield borrowed
        finally:
            borrowed.detach()
