"""Retries a call to the Hub after a transient failure.

huggingface_hub retries some of its requests for a file, but none of those that list a repository.
"""

import itertools
import logging
import random
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

MAX_RETRIES = 5
MAX_WAIT_SECONDS = 330  # all waits together; the Hub counts requests in windows of five minutes
_MAX_CONNECT_RETRIES = 2  # so that a machine with no network fails quickly
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)

log = logging.getLogger(__name__)


def with_retries(call: Callable[[], T], what: str, max_wait: float = MAX_WAIT_SECONDS) -> T:
    """Waits 1, 2, 4, 8 and 16 seconds, or as long as the Hub asks. Raises the last failure."""
    waited = 0.0
    for retry in itertools.count():
        try:
            return call()
        except Exception as error:
            failure = root_failure(error)
            # The jitter keeps servers that started together from coming back together.
            wait = max(2**retry * random.uniform(1, 1.25), _requested_wait(failure))
            if retry >= _retries_for(failure) or waited + wait > max_wait:
                raise
            log.warning("%s: %s; trying again in %.0f s", what, describe(error), wait)
            time.sleep(wait)
            waited += wait
    raise AssertionError("unreachable")


def root_failure(error: BaseException) -> BaseException:
    """Returns the HTTP or network error that huggingface_hub wrapped, or else `error` itself."""
    cause: BaseException | None = error
    while cause and not (_response(cause) or _is_a(cause, "TransportError")):
        cause = cause.__cause__
    return cause or error


def describe(error: BaseException) -> str:
    failure = root_failure(error)
    if response := _response(failure):
        hint = "; setting HF_TOKEN raises its rate limit" * (response.status_code == 429)
        return f"the Hub answered {response.status_code} {response.reason_phrase}{hint}"
    return " ".join(str(failure).split()) or type(failure).__name__


def _retries_for(failure: BaseException) -> int:
    if response := _response(failure):
        return MAX_RETRIES if response.status_code in _TRANSIENT_STATUSES else 0
    if _is_a(failure, "ConnectError", "ConnectTimeout"):
        return _MAX_CONNECT_RETRIES
    transient = _is_a(failure, "NetworkError", "TimeoutException", "RemoteProtocolError")
    return MAX_RETRIES if transient else 0


def _requested_wait(failure: BaseException) -> int:
    """Reads the seconds from `Retry-After: 30`, or from the Hub's `RateLimit: "api";r=0;t=30`."""
    if not (response := _response(failure)):
        return 0
    seconds = response.headers.get("retry-after", "")
    if not seconds and response.status_code == 429:
        seconds = response.headers.get("ratelimit", "").partition("t=")[2].partition(";")[0]
    return int(seconds[:9]) if seconds.isdecimal() else 0


def _response(error: BaseException) -> Any:
    return getattr(error, "response", None)


def _is_a(error: BaseException, *class_names: str) -> bool:
    """Compares by name: huggingface_hub 1 raises httpx's classes, and version 2 httpx2's."""
    return any(base.__name__ in class_names for base in type(error).__mro__)
