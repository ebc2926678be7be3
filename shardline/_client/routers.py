"""A client's connections to its routers, and the choice of one for each attempt of a call."""

import itertools
import random
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import grpc

from shardline._client.errors import must_be
from shardline_proto.generation_pb2_grpc import GenerationStub

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # While a call is open, pings find a frozen router or a cut link within 20 s.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    # By default, gRPC would wait up to two minutes before it finds that a router is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
# Despite its name, this limits the time to connect. It is 20 s if there is no other router to try.
_QUICK_CONNECT = "grpc.min_reconnect_backoff_ms", 5000
_AVOID_SECONDS = 2.0  # After a router has failed a call, the others go first for this long.
_connection_numbers = itertools.count(1)


@dataclass(eq=False)
class Connection:
    router: int  # an index into the client's addresses
    channel: Any  # gRPC's blocking kind, or its asyncio kind
    stub: Any
    open_calls: int = 0


class Routers:
    """Threads may share it. The client closes the channels that `unused` and `close` return."""

    def __init__(self, addresses: object, open_channel: Callable[[str, list[Any]], Any]) -> None:
        self._addresses, self._open_channel = _parse(addresses), open_channel
        self._connections = [self._connect(router, 0) for router in range(len(self))]
        self._replaced: list[Connection] = []
        # By router and model. None stands for all models.
        self._avoided_until: dict[tuple[int, str | None], float] = {}
        self._turn = random.randrange(len(self))  # Or all new clients would start with the first.
        self._lock = threading.RLock()  # A stream that is garbage collected calls `release`.
        self.have_answered = self.is_closed = False

    def __len__(self) -> int:
        return len(self._addresses)

    def acquire(self, skipped: Collection[int], model: str) -> Connection:
        """Picks the router with the fewest open calls, and takes turns among equals."""
        now = time.monotonic()

        def rank(connection: Connection) -> tuple[bool, int, int]:
            keys = (connection.router, None), (connection.router, model)
            is_avoided = any(self._avoided_until.get(key, 0) > now for key in keys)
            return is_avoided, connection.open_calls, (connection.router - self._turn) % len(self)

        with self._lock:
            chosen = min((c for c in self._connections if c.router not in skipped), key=rank)
            chosen.open_calls += 1
            self._turn = chosen.router + 1
        return chosen

    def release(self, connection: Connection) -> None:
        with self._lock:
            connection.open_calls -= 1

    def avoid(self, connection: Connection, model: str | None) -> None:
        """A router that refuses one model may hold a replica of another."""
        now = time.monotonic()
        with self._lock:
            self._avoided_until = {k: end for k, end in self._avoided_until.items() if end > now}
            self._avoided_until[connection.router, model] = now + _AVOID_SECONDS

    def replace(self, connection: Connection) -> None:
        """Makes later calls connect again, as a load balancer may then pick another router."""
        router = connection.router
        with self._lock:
            if self._connections[router] is connection and not self.is_closed:
                self._connections[router] = self._connect(router, next(_connection_numbers))
                self._replaced.append(connection)

    def unused(self) -> list[Any]:
        """Gives up the channels that were replaced, and whose last call has ended."""
        if not self._replaced:
            return []
        with self._lock:
            idle = [connection for connection in self._replaced if not connection.open_calls]
            self._replaced = [connection for connection in self._replaced if connection.open_calls]
        return [connection.channel for connection in idle]

    def close(self) -> list[Any]:
        with self._lock:
            self.is_closed = True
            return [connection.channel for connection in self._connections + self._replaced]

    def _connect(self, router: int, number: int) -> Connection:
        # gRPC shares a socket among the channels that have the same address and options.
        options = [*_CHANNEL_OPTIONS, ("shardline.connection", number)]
        options += [_QUICK_CONNECT] if len(self) > 1 else []
        channel: grpc.Channel = self._open_channel(self._addresses[router], options)
        return Connection(router, channel, GenerationStub(channel))


def _parse(given: object) -> list[str]:
    entries = [given.decode(errors="replace") if isinstance(given, bytes) else given]
    if isinstance(given, str):
        # In these two schemes of gRPC's own, commas are part of one address.
        entries = [given] if given.startswith(("ipv4:", "ipv6:")) else [*given.split(",")]
    elif isinstance(given, Sequence) and not isinstance(given, bytes):
        entries = list(given)
    addresses = [entry.strip() for entry in entries if isinstance(entry, str)]
    if len(addresses) < len(entries) or not any(addresses):
        raise must_be("address", 'a string such as "localhost:50051", or a list of those', given)
    return list(dict.fromkeys(filter(None, addresses)))
