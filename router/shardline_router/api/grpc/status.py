"""Ends a call with an error: a status code, a message, and details for programs."""

from typing import Any, TypeAlias

import grpc
from google.rpc import error_details_pb2, status_pb2

from shardline_router.core.errors import ErrorKind, RequestError, drop_tracebacks

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

CODES = {
    ErrorKind.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    ErrorKind.TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    ErrorKind.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    ErrorKind.CONFLICT: grpc.StatusCode.ALREADY_EXISTS,
    ErrorKind.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    ErrorKind.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    ErrorKind.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    ErrorKind.FAILED: grpc.StatusCode.INTERNAL,
}
# Clients allow 8 KiB of trailers. The message is there twice: percent-encoded, which may triple
# its size, and in the details, which are in base64.
_MAX_MESSAGE_BYTES, _MAX_DESCRIPTION_BYTES = 1300, 400


async def abort(context: Context, code: grpc.StatusCode, error: Exception) -> None:
    drop_tracebacks(error)
    message = _shortened(str(error), _MAX_MESSAGE_BYTES)
    if isinstance(error, RequestError):
        details = ("grpc-status-details-bin", _status(code, message, error).SerializeToString())
        trailers: list[Any] = [*(context.trailing_metadata() or ()), details]
        if (seconds := error.retry_seconds) is not None:  # A channel's retry policy obeys this.
            trailers.append(("grpc-retry-pushback-ms", str(round(1000 * seconds))))
        context.set_trailing_metadata(tuple(trailers))
    await context.abort(code, message)


def _status(code: grpc.StatusCode, message: str, error: RequestError) -> status_pb2.Status:
    status = status_pb2.Status(code=code.value[0], message=message)
    reason = "CONTEXT_OVERFLOW" if error.context_overflow else error.kind.name
    known = {"field": error.field, "index": error.index}
    metadata = {key: str(value) for key, value in known.items() if value is not None}
    status.details.add().Pack(
        error_details_pb2.ErrorInfo(reason=reason, domain="shardline", metadata=metadata)
    )
    if (seconds := error.retry_seconds) is not None:
        retry = error_details_pb2.RetryInfo()
        retry.retry_delay.FromMilliseconds(round(1000 * seconds))
        status.details.add().Pack(retry)
    if error.field:
        bad_request = error_details_pb2.BadRequest()
        bad_request.field_violations.add(
            field=error.field if error.index is None else f"{error.field}[{error.index}]",
            description=_shortened(error.reason, _MAX_DESCRIPTION_BYTES),
        )
        status.details.add().Pack(bad_request)
    return status


def _shortened(text: str, max_bytes: int) -> str:
    return text.encode(errors="replace")[:max_bytes].decode(errors="ignore")
