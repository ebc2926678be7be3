"""How the public ports behave."""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shardline_router.core.errors import ErrorKind, RequestError
from shardline_router.core.limits import Caps


@dataclass(frozen=True)
class ApiOptions:
    hostname: str
    port: int
    grpc_port: int
    key: bytes = field(repr=False)  # empty for none
    tls: tuple[Path, Path] | None  # certificate and key
    cors_origins: Sequence[str]
    max_request_bytes: int
    max_connections: int  # on each port
    idle_seconds: float
    tgi_caps: Caps
    prefill_logprobs: bool
    model_sha: str | None


def has_key(header: str, key: bytes) -> bool:
    """True too if there is no key to have."""
    scheme, _, given = header.partition(" ")
    matches = hmac.compare_digest(given.strip().encode("latin-1", "replace"), key)
    return not key or (scheme.lower() == "bearer" and matches)


def check_key(header: str, key: bytes, which: str) -> None:
    if not has_key(header, key):
        raise RequestError(
            ErrorKind.UNAUTHENTICATED, f"send the {which} key, as `authorization: Bearer KEY`"
        )
