"""Waiting for other ranks through torch's process groups, which cannot be interrupted."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

POLL_SECONDS = 0.1


@contextlib.contextmanager
def as_connection_error() -> Iterator[None]:
    """torch raises a plain RuntimeError for a lost peer, which would look like a bug here."""
    try:
        yield
    except RuntimeError as error:
        # NCCL gives the cause last, and a C++ stack trace may follow.
        text = str(error).partition("\nException raised from")[0]
        first_line, cause = text.partition("\n")[0], text.partition("Last error:")[2].strip()
        details = f" ({' '.join(cause.split())})" if cause else ""
        raise ConnectionError(f"the link to another shard failed: {first_line}{details}") from None


def raise_if_aborted(aborted: threading.Event) -> None:
    if aborted.is_set():
        raise ConnectionAbortedError("the group was given up")


def call_until_aborted(function: Callable[[], T], aborted: threading.Event) -> T:
    """Runs `function` on another thread, and leaves that thread behind once `aborted` is set."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(function())
        except Exception as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    while not result.done():
        raise_if_aborted(aborted)
        thread.join(POLL_SECONDS)
    with as_connection_error():
        return result.result()
