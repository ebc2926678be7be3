import contextlib
import enum
import logging
import traceback
from collections.abc import Iterator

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


class RequestError(Exception):
    """Ends one request. Each API has its own status for each kind."""

    def __init__(self, kind: ErrorKind, reason: str, field: str | None = None) -> None:
        super().__init__(f"`{field}` {reason}" if field else reason)
        self.kind, self.reason, self.field = kind, reason, field

    @property
    def of_template(self) -> bool:
        return self.field == "messages" and "template" in self.reason


def invalid(field: str, reason: str) -> RequestError:
    return RequestError(ErrorKind.INVALID, reason, field)


def internal_error(error: BaseException) -> RequestError:
    """Logs a bug that one request ran into, and gives the error that ends that request."""
    # Not the exception's message, which may quote the request.
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    log.error("a request failed with %s\nTraceback:\n%s", type(error).__name__, frames)
    return RequestError(
        ErrorKind.FAILED, "the server failed on this request; its log has the cause"
    )


@contextlib.contextmanager
def bugs_as_errors() -> Iterator[None]:
    """Gives the caller an error in its API's own form, whatever goes wrong."""
    try:
        yield
    except (RequestError, ConnectionAbortedError):
        raise
    except Exception as error:
        raise internal_error(error) from None


@contextlib.contextmanager
def fields_called(**names: str) -> Iterator[None]:
    """Errors name a field as an API spells it."""
    try:
        yield
    except RequestError as error:
        raise RequestError(
            error.kind, error.reason, names.get(error.field or "", error.field)
        ) from None


def excerpt(value: object) -> str:
    """A user's value, escaped and short enough for a message or a gRPC trailer."""
    text = repr(value)
    return text if len(text) <= 200 else text[:200] + "..."
