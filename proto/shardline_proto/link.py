"""What router and shard must agree on to reach each other. Internal."""

from dataclasses import dataclass, field

PROTOCOL_VERSION = 9
SECRET_HEADER = "shardline-secret-bin"
CLAIMED_HEADER = "shardline-claimed"
MAX_ROUTERS = 32  # that attend one shard
# A draft model's KV cache holds this many tokens, shared among at most this many sequences.
DRAFT_CACHE_TOKENS, MAX_DRAFT_SLOTS = 32768, 16
MAX_DRAFT_TOKENS = 32  # the highest --speculate

CHANNEL_OPTIONS: list[tuple[str, int | str]] = [
    # Steps and their results are bounded by the router's limits, not by gRPC's 4 MiB.
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # A fixed, wide window: the pings that would tune it keep an idle server waking up.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
]
# Ends a connection within 20 s if the other side freezes, or its host vanishes without closing it.
KEEPALIVE_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


@dataclass(frozen=True)
class Tls:
    """PEM data for mutual TLS."""

    certificate: bytes
    key: bytes = field(repr=False)
    authority: bytes


@dataclass(frozen=True)
class Credentials:
    secret: bytes = field(default=b"", repr=False)
    tls: Tls | None = None


@dataclass(frozen=True)
class Address:
    """A TCP host and port. If there is no port, `host` is the path of a Unix socket."""

    host: str
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Address":
        if text.startswith("unix:") and text != "unix:":
            return cls(text.removeprefix("unix:"))
        host, _, port = text.rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65535:
            raise ValueError(f"{text!r} is not HOST:PORT or unix:PATH")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        if self.port is None:
            return f"unix:{self.host}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
