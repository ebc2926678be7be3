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
    ) -> None:
        super().__init__(code, message)
        self.code, self.message, self.request_id = code, message, request_id
        self.reason, self.field, self.index = reason, field, index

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
        info = _error_info(trailers.get("grpc-status-details-bin", b""))
        index = info.metadata.get("index", "")
        raise ShardlineError(
            error.code(),
            error.details() or "",
            reason=info.reason or None,
            field=info.metadata.get("field"),
            index=int(index) if index.isdecimal() else None,
            request_id=trailers.get("x-request-id"),
        ) from None


def _error_info(status: bytes) -> error_details_pb2.ErrorInfo:
    """Returns an empty message if the details are missing, or are those of a proxy."""
    info = error_details_pb2.ErrorInfo()
    with contextlib.suppress(DecodeError):
        for detail in status_pb2.Status.FromString(status).details:
            if detail.Unpack(info) and info.domain == "shardline":
                return info
    return error_details_pb2.ErrorInfo()
