"""The errors that users see, and helpers that word them."""

import contextlib
import enum
import logging
import traceback
from collections.abc import Iterator
from typing import NamedTuple

# Clients sleep for as long as they are told, and OpenAI's does not retry if that is over 2 minutes.
_MIN_RETRY_SECONDS, _DEFAULT_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.5, 1.0, 60.0

log = logging.getLogger(__name__)


class StartupError(Exception):
    """The router cannot start; the message says why, and what to do about it."""


class ErrorKind(enum.Enum):
    INVALID = enum.auto()
    TOO_LARGE = enum.auto()
    NOT_FOUND = enum.auto()
    CONFLICT = enum.auto()
    UNAUTHENTICATED = enum.auto()
    OVERLOADED = enum.auto()
    UNAVAILABLE = enum.auto()
    FAILED = enum.auto()


class ContextOverflow(NamedTuple):
    """Agents shorten their history on this error, so each API words it as its clients expect."""

    prompt_tokens: int  # only an estimate for a text that was refused before all was tokenized
    limit: int  # the most tokens that the prompt could have had


class RequestError(Exception):
    """Ends one call. Each API maps `kind` to a status, and sends the message to the client.

    If a `field` is given, `reason` continues a sentence that starts with the field's name.
    """

    def __init__(
        self,
        kind: ErrorKind,
        reason: str,
        field: str | None = None,
        context_overflow: ContextOverflow | None = None,
        index: int | None = None,
        retry_after: float | None = None,
    ) -> None:
        """`index` says which input was refused, if the call has several. `retry_after` estimates
        the seconds until the same call would be admitted."""
        position = "" if index is None else f" at index {index}"
        subject = f"`{field}`{position} " if field else ""
        super().__init__(subject + reason)
        self.kind, self.reason, self.field = kind, reason, field
        self.context_overflow, self.index = context_overflow, index
        self.retry_after = retry_after

    @property
    def retry_seconds(self) -> float | None:
        """How long to tell the client to wait, or None if waiting would not help."""
        if self.kind not in (ErrorKind.OVERLOADED, ErrorKind.UNAVAILABLE):
            return None
        estimate = _DEFAULT_RETRY_SECONDS if self.retry_after is None else self.retry_after
        return min(max(_MIN_RETRY_SECONDS, estimate), _MAX_RETRY_SECONDS)

    @property
    def is_template_error(self) -> bool:
        """Whether the chat template caused it. TGI's errors and metrics tell these apart."""
        return self.field == "messages" and "template" in self.reason


def invalid(field: str, reason: str) -> RequestError:
    return RequestError(ErrorKind.INVALID, reason, field)


def too_long(field: str, reason: str, prompt_tokens: int, limit: int) -> RequestError:
    return RequestError(ErrorKind.INVALID, reason, field, ContextOverflow(prompt_tokens, limit))


def internal_error(error: BaseException) -> RequestError:
    """Logs a bug that one request ran into, and returns the error that ends that request."""
    # The exception's message is left out of the log, because it may quote the request.
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    log.error("a request failed with %s\nTraceback:\n%s", type(error).__name__, frames)
    return RequestError(
        ErrorKind.FAILED, "the server failed on this request; its log has the cause"
    )


def drop_tracebacks(error: BaseException | None) -> None:
    """Frees a handled error's frames at once. They hold the request, and often the error itself,
    so under a flood of refusals the garbage collector would stop the router for long."""
    while error:
        error.__traceback__ = None
        error = error.__context__


@contextlib.contextmanager
def bugs_as_errors() -> Iterator[None]:
    """Turns unexpected exceptions into `RequestError`s, so the client gets its API's error form."""
    try:
        yield
    except (RequestError, ConnectionAbortedError):
        raise
    except Exception as error:
        raise internal_error(error) from None


@contextlib.contextmanager
def renaming_fields(**names: str) -> Iterator[None]:
    """Renames the field of an error raised in the block, from `Request`'s name to the API's."""
    try:
        yield
    except RequestError as error:
        field = names.get(error.field or "", error.field)
        raise RequestError(
            error.kind, error.reason, field, error.context_overflow, error.index, error.retry_after
        ) from None


@contextlib.contextmanager
def naming_input(index: int | None) -> Iterator[None]:
    """Makes an error raised in the block say which of the call's inputs caused it."""
    try:
        yield
    except RequestError as error:
        if index is None or error.kind is not ErrorKind.INVALID:
            raise
        raise RequestError(
            error.kind, error.reason, error.field, error.context_overflow, index
        ) from None


def excerpt(value: object) -> str:
    """A user's value, escaped and short enough for a message or a gRPC trailer."""
    text = repr(value)
    return text if len(text) <= 200 else text[:200] + "..."
