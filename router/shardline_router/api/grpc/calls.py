"""What every call goes through: its key, its telemetry and its status."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError

from shardline_router.api.options import check_key
from shardline_router.errors import Kind, RequestError
from shardline_router.telemetry.calls import Call, Telemetry

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_CODES = {
    Kind.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    Kind.TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Kind.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Kind.CONFLICT: grpc.StatusCode.ALREADY_EXISTS,
    Kind.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Kind.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Kind.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Kind.FAILED: grpc.StatusCode.INTERNAL,
}
_MESSAGE_BYTES = 2000  # escaped, it must fit the 8 KiB that clients allow a trailer


class Calls:
    def __init__(self, telemetry: Telemetry, key: bytes, which: str = "API") -> None:
        self._telemetry, self._key, self._which = telemetry, key, which

    @contextlib.asynccontextmanager
    async def unlogged(self, context: Context) -> AsyncIterator[None]:
        try:
            self._authenticate(context)
            yield
        except RequestError as error:
            await _abort(context, error)

    @contextlib.asynccontextmanager
    async def of(
        self, context: Context, method: str, generates: bool = False
    ) -> AsyncIterator[Call]:
        try:
            with self._telemetry.call(
                f"shardline.v1.{method}", _headers(context), generates
            ) as call:
                context.set_trailing_metadata((("x-request-id", call.id),))
                self._authenticate(context)
                yield call
        except RequestError as error:
            await _abort(context, error)
        except ConnectionAbortedError as error:
            await context.abort(grpc.StatusCode.CANCELLED, str(error))

    def _authenticate(self, context: Context) -> None:
        check_key(_headers(context).get("authorization", ""), self._key, self._which)


class Parsing(grpc.aio.ServerInterceptor):
    """Reads each call's message. gRPC would wait for it for ever, and answer a corrupt one with
    UNKNOWN and a traceback."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    async def intercept_service(self, continuation: Any, details: grpc.HandlerCallDetails) -> Any:
        handler = await continuation(details)
        if not handler or not details.method.startswith("/shardline."):
            return handler

        async def parsed(_: object, context: Context) -> Any:
            try:
                async with asyncio.timeout(self._seconds):
                    data = await context.read()
                if not isinstance(data, bytes):
                    raise DecodeError("the call has no message")
                request = handler.request_deserializer(data)
            except DecodeError as error:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            except TimeoutError:
                await context.abort(grpc.StatusCode.CANCELLED, "no message came (--idle-timeout)")
            return await (handler.unary_stream or handler.unary_unary)(request, context)

        kind = "stream_stream" if handler.response_streaming else "stream_unary"
        return handler._replace(request_streaming=True, request_deserializer=None, **{kind: parsed})


def _headers(context: Context) -> dict[str, str]:
    return {name: str(value) for name, value in context.invocation_metadata() or ()}


async def _abort(context: Context, error: RequestError) -> None:
    message = str(error).encode()[:_MESSAGE_BYTES].decode(errors="ignore")
    await context.abort(_CODES[error.kind], message)
