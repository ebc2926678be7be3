"""Checks the `authorization` header, for HTTP and gRPC alike."""

import hmac

from shardline_router.core.errors import ErrorKind, RequestError


def has_key(header: str, key: bytes) -> bool:
    """Whether the header carries the key. Any header passes if the key is empty."""
    scheme, _, given = header.partition(" ")
    matches = hmac.compare_digest(given.strip().encode("latin-1", "replace"), key)
    return not key or (scheme.lower() == "bearer" and matches)


def check_key(header: str, key: bytes, key_name: str) -> None:
    if not has_key(header, key):
        raise RequestError(
            ErrorKind.UNAUTHENTICATED, f"send the {key_name} key, as `authorization: Bearer KEY`"
        )
