"""Clients for the gRPC API.

`embed` and `rerank` return plain Python values. The other replies are the messages of
`shardline_proto.generation_pb2`.
"""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar, Unpack, cast, overload

import grpc

from shardline._client import images, pooling, requests
from shardline._client.attempts import Attempts, Progress
from shardline._client.errors import ShardlineError, invalid, must_be
from shardline._client.fields import build
from shardline._client.options import (
    Adapter,
    EmbedOptions,
    Input,
    Inputs,
    Message,
    Options,
    RerankOptions,
    TokenizeOptions,
)
from shardline._client.pooling import Ranked
from shardline._client.replies import choices, collect
from shardline._client.routers import Routers
from shardline_proto import generation_pb2 as pb

__all__ = [
    "Adapter",
    "AsyncClient",
    "Client",
    "Message",
    "Options",
    "Ranked",
    "ShardlineError",
    "choices",
    "collect",
]

T = TypeVar("T")

_ADDRESS = "localhost:50051"
_RETRY_SECONDS = 60.0
_MAX_SECONDS = 1e9  # gRPC's deadline overflows on far larger timeouts, and expires at once.


class Client:
    """A blocking client, which threads may share. A call that fails raises ShardlineError.

    An `input` is text, token ids or chat messages, or a list of such inputs. An earlier reply may
    be one of the messages. A message's content may be a list of texts and images: OpenAI's parts,
    a file's bytes, a `pathlib.Path` or a PIL image. `timeout` limits the whole call, in seconds.
    `tls` is True to trust the system's CAs, or the PEM certificate of the one CA to trust.

    `address` may name several routers of one model, in a list or with commas. Calls are spread over
    them, and move to another if one fails. A stream goes on where it broke, even with one address.
    A call waits up to `retry_seconds` for a router to come back, and 0 turns all retries off.
    """

    def __init__(
        self,
        address: str | Sequence[str] = _ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool | bytes = False,
        retry_seconds: float = _RETRY_SECONDS,
    ) -> None:
        self._metadata = _metadata(api_key)
        self._retry_seconds = _seconds(retry_seconds, "retry_seconds")
        self._routers = Routers(address, functools.partial(_open_channel, grpc, tls))

    def generate(
        self, input: Input | Inputs, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> pb.GenerateResponse:
        request = requests.generate(input, options)
        return cast(pb.GenerateResponse, self._call("Generate", request, timeout))

    def stream(
        self, input: Input | Inputs, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[pb.GenerateStreamResponse, None, None]:
        """Yields one message per token, even with `coalesce`. Closing it cancels the request."""
        progress = Progress(requests.generate(input, options))
        attempts = Attempts(
            self._routers, self._retry_seconds, _timeout(timeout), progress.model, progress
        )
        while not progress.is_complete:
            self._prepare(attempts)
            with attempts.next() as stub:
                call = progress.open(stub, timeout=attempts.seconds_left, metadata=self._metadata)
                try:
                    for message in call:
                        yield from progress.record(message)
                    return
                finally:
                    call.cancel()

    def tokenize(
        self, input: Input, *, timeout: float | None = None, **options: Unpack[TokenizeOptions]
    ) -> pb.TokenizeResponse:
        request = requests.tokenize(input, options)
        return cast(pb.TokenizeResponse, self._call("Tokenize", request, timeout))

    @overload
    def embed(  # type: ignore[overload-overlap]
        self,
        input: str | Sequence[int],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> list[float]: ...

    @overload
    def embed(
        self,
        input: Iterable[str | Sequence[int]],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> list[list[float]]: ...

    def embed(self, input: Any, *, timeout: float | None = None, **options: Any) -> list[Any]:
        """Returns the vector of a text or of token ids. For a list of those, it returns a list."""
        request, is_batch = pooling.embed_request(input, options)
        reply = self._call("Embed", request, timeout)
        return pooling.vectors(reply, is_batch)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> list[Ranked]:
        """Scores each document by how well it answers the query, and returns the best first."""
        request = pooling.rerank_request(query, documents, options)
        reply = self._call("Rerank", request, timeout)
        return pooling.ranking(request, reply)

    def info(self, model: str | None = None, *, timeout: float | None = None) -> pb.InfoResponse:
        request = build(pb.InfoRequest, {"model": model})
        return cast(pb.InfoResponse, self._call("Info", request, timeout))

    def close(self) -> None:
        for channel in self._routers.close():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, request: object, timeout: float | None) -> Any:
        model = getattr(request, "model", "")
        attempts = Attempts(self._routers, self._retry_seconds, _timeout(timeout), model)
        while True:
            self._prepare(attempts)
            with attempts.next() as stub:
                rpc = getattr(stub, method)
                return rpc(request, timeout=attempts.seconds_left, metadata=self._metadata)

    def _prepare(self, attempts: Attempts) -> None:
        for channel in self._routers.unused():
            channel.close()
        if attempts.pause:
            time.sleep(attempts.pause)


class AsyncClient:
    """The same as Client, for asyncio. Create it inside the running event loop."""

    def __init__(
        self,
        address: str | Sequence[str] = _ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool | bytes = False,
        retry_seconds: float = _RETRY_SECONDS,
    ) -> None:
        self._metadata = _metadata(api_key)
        self._retry_seconds = _seconds(retry_seconds, "retry_seconds")
        self._routers = Routers(address, functools.partial(_open_channel, grpc.aio, tls))

    async def generate(
        self, input: Input | Inputs, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> pb.GenerateResponse:
        request = await _translate(requests.generate, input, options)
        return cast(pb.GenerateResponse, await self._call("Generate", request, timeout))

    async def stream(
        self, input: Input | Inputs, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[pb.GenerateStreamResponse, None]:
        progress = Progress(await _translate(requests.generate, input, options))
        attempts = Attempts(
            self._routers, self._retry_seconds, _timeout(timeout), progress.model, progress
        )
        while not progress.is_complete:
            await self._prepare(attempts)
            with attempts.next() as stub:
                call = progress.open(stub, timeout=attempts.seconds_left, metadata=self._metadata)
                try:
                    async for message in call:
                        for part in progress.record(message):
                            yield part
                    return
                finally:
                    call.cancel()

    async def tokenize(
        self, input: Input, *, timeout: float | None = None, **options: Unpack[TokenizeOptions]
    ) -> pb.TokenizeResponse:
        request = await _translate(requests.tokenize, input, options)
        return cast(pb.TokenizeResponse, await self._call("Tokenize", request, timeout))

    @overload
    async def embed(  # type: ignore[overload-overlap]
        self,
        input: str | Sequence[int],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> list[float]: ...

    @overload
    async def embed(
        self,
        input: Iterable[str | Sequence[int]],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> list[list[float]]: ...

    async def embed(self, input: Any, *, timeout: float | None = None, **options: Any) -> list[Any]:
        request, is_batch = pooling.embed_request(input, options)
        reply = await self._call("Embed", request, timeout)
        return pooling.vectors(reply, is_batch)

    async def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> list[Ranked]:
        request = pooling.rerank_request(query, documents, options)
        reply = await self._call("Rerank", request, timeout)
        return pooling.ranking(request, reply)

    async def info(
        self, model: str | None = None, *, timeout: float | None = None
    ) -> pb.InfoResponse:
        request = build(pb.InfoRequest, {"model": model})
        return cast(pb.InfoResponse, await self._call("Info", request, timeout))

    async def close(self) -> None:
        for channel in self._routers.close():
            await channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, method: str, request: object, timeout: float | None) -> Any:
        model = getattr(request, "model", "")
        attempts = Attempts(self._routers, self._retry_seconds, _timeout(timeout), model)
        while True:
            await self._prepare(attempts)
            with attempts.next() as stub:
                rpc = getattr(stub, method)
                return await rpc(request, timeout=attempts.seconds_left, metadata=self._metadata)

    async def _prepare(self, attempts: Attempts) -> None:
        for channel in self._routers.unused():
            await channel.close(None)
        if attempts.pause:
            await asyncio.sleep(attempts.pause)


async def _translate(
    translate: Callable[[Any, Mapping[str, Any]], T], input: Any, options: Mapping[str, Any]
) -> T:
    """Reading or encoding an image would block the event loop, so that is done on a thread."""
    if images.has_slow_image(input):
        return await asyncio.to_thread(translate, input, options)
    return translate(input, options)


def _open_channel(api: Any, tls: bool | bytes, address: str, options: list[Any]) -> Any:
    """`api` is `grpc` or `grpc.aio`."""
    if not tls:
        return api.insecure_channel(address, options)
    trust = grpc.ssl_channel_credentials(tls if isinstance(tls, bytes) else None)
    return api.secure_channel(address, trust, options)


def _metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    if not api_key:
        return ()
    if not (isinstance(api_key, str) and api_key.isascii() and api_key.isprintable()):
        raise invalid("api_key", "must be a string of printable ASCII, with no newline")
    return (("authorization", f"Bearer {api_key}"),)


def _timeout(timeout: Any) -> float | None:
    return None if timeout is None else _seconds(timeout, "timeout")


def _seconds(value: Any, name: str) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not math.isnan(value):
            return min(max(float(value), 0.0), _MAX_SECONDS)
    raise must_be(name, "a number of seconds", value)
