"""`ShardlineError`, from a failed call or from an argument that cannot be sent."""

import contextlib
import reprlib
from collections.abc import Iterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2


class ShardlineError(Exception):
    """A call failed. generation.proto says what each status `code` and each `reason` means.

    `field` is the argument or field at fault, and `index` the input at fault in a list of them.
    `retry_after` is how many seconds the server asks the caller to wait before it tries again.
    Each detail is None if it is unknown, as when the server could not be reached.
    """

    def __init__(
        self,
        code: grpc.StatusCode,
        message: str,
        *,
        reason: str | None = None,
        field: str | None = None,
        index: int | None = None,
        request_id: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(code, message)
        self.code, self.message, self.request_id = code, message, request_id
        self.reason, self.field, self.index = reason, field, index
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


def invalid(path: str, reason: str) -> ShardlineError:
    """Refuses an argument as the server would. `path` is its name, or such as `tools[0].name`."""
    argument = path.partition(".")[0].partition("[")[0]
    return ShardlineError(
        grpc.StatusCode.INVALID_ARGUMENT, f"`{path}` {reason}", reason="INVALID", field=argument
    )


def must_be(path: str, expected: str, value: object) -> ShardlineError:
    return invalid(path, f"must be {expected}, not {excerpt(value)}")


@contextlib.contextmanager
def naming_input(index: int) -> Iterator[None]:
    """Makes an error raised in the block say which entry of a list of inputs caused it."""
    try:
        yield
    except ShardlineError as error:
        error.index = index
        raise


def excerpt(value: object) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer with thousands of digits.
        return "such a large number"


@contextlib.contextmanager
def rpc_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        trailers: dict[str, Any] = dict(iter(error.trailing_metadata() or ()))  # type: ignore[arg-type]
        info, retry_after = _details(trailers.get("grpc-status-details-bin", b""))
        index = info.metadata.get("index", "")
        raise ShardlineError(
            error.code(),
            error.details() or "",
            reason=info.reason or None,
            field=info.metadata.get("field"),
            index=int(index) if index.isdecimal() else None,
            request_id=trailers.get("x-request-id"),
            retry_after=retry_after,
        ) from None


def _details(status: bytes) -> tuple[error_details_pb2.ErrorInfo, float | None]:
    """The message is empty if the details are missing, or are those of a proxy."""
    info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    with contextlib.suppress(DecodeError):
        details = status_pb2.Status.FromString(status).details
        if any(detail.Unpack(info) and info.domain == "shardline" for detail in details):
            has_delay = any(detail.Unpack(retry) for detail in details)
            return info, retry.retry_delay.ToMilliseconds() / 1000 if has_delay else None
    return error_details_pb2.ErrorInfo(), None
