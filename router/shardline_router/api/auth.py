"""Checks a call's key, for HTTP and gRPC alike."""

import hmac

from shardline_router.core.errors import ErrorKind, RequestError


def has_key(authorization: str, key: bytes, x_api_key: str = "") -> bool:
    """Whether either header carries the key. Anything passes if the key is empty.

    Anthropic's clients send `x-api-key`, and some send an unrelated bearer token beside it.
    """
    scheme, _, token = authorization.partition(" ")
    candidates = (token if scheme.lower() == "bearer" else "", x_api_key)
    return not key or any(
        hmac.compare_digest(given.strip().encode("latin-1", "replace"), key) for given in candidates
    )


def check_key(authorization: str, key: bytes, key_name: str, x_api_key: str = "") -> None:
    if not has_key(authorization, key, x_api_key):
        raise RequestError(
            ErrorKind.UNAUTHENTICATED, f"send the {key_name} key, as `authorization: Bearer KEY`"
        )
