"""Clients for the gRPC API.

`embed` and `rerank` return plain Python values. The other replies are the messages of
`shardline_proto.generation_pb2`.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar, Unpack, overload

import grpc

from shardline._client import images, pooling, requests
from shardline._client.errors import ShardlineError, invalid, must_be, rpc_errors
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
from shardline._client.replies import choices, collect, split
from shardline_proto import generation_pb2 as pb
from shardline_proto.generation_pb2_grpc import GenerationStub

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
_CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1)]
_MAX_SECONDS = 1e9  # gRPC's deadline overflows on far larger timeouts, and expires at once.


class Client:
    """A blocking client, which threads may share. A call that fails raises ShardlineError.

    An `input` is text, token ids or chat messages, or a list of such inputs. An earlier reply may
    be one of the messages. A message's content may be a list of texts and images: OpenAI's parts,
    a file's bytes, a `pathlib.Path` or a PIL image. `timeout` limits the whole call, in seconds.
    `tls` is True to trust the system's CAs, or the PEM certificate of the one CA to trust.
    """

    def __init__(
        self, address: str = _ADDRESS, *, api_key: str | None = None, tls: bool | bytes = False
    ) -> None:
        _check_address(address)
        self._metadata = _metadata(api_key)
        self._channel = (
            grpc.secure_channel(address, _trust(tls), _CHANNEL_OPTIONS)
            if tls
            else grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        )
        self._stub = GenerationStub(self._channel)

    def generate(
        self, input: Input | Inputs, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> pb.GenerateResponse:
        with rpc_errors():
            return self._stub.Generate(
                requests.generate(input, options),
                timeout=_seconds(timeout),
                metadata=self._metadata,
            )

    def stream(
        self, input: Input | Inputs, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[pb.GenerateStreamResponse, None, None]:
        """Yields one message per token, even with `coalesce`. Closing it cancels the request."""
        call = self._stub.GenerateStream(
            requests.generate(input, options), timeout=_seconds(timeout), metadata=self._metadata
        )
        try:
            with rpc_errors():
                for message in call:
                    yield from split(message)
        finally:
            call.cancel()

    def tokenize(
        self, input: Input, *, timeout: float | None = None, **options: Unpack[TokenizeOptions]
    ) -> pb.TokenizeResponse:
        request = requests.tokenize(input, options)
        with rpc_errors():
            return self._stub.Tokenize(request, timeout=_seconds(timeout), metadata=self._metadata)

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
        with rpc_errors():
            reply = self._stub.Embed(request, timeout=_seconds(timeout), metadata=self._metadata)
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
        with rpc_errors():
            reply = self._stub.Rerank(request, timeout=_seconds(timeout), metadata=self._metadata)
        return pooling.ranking(request, reply)

    def info(self, model: str | None = None, *, timeout: float | None = None) -> pb.InfoResponse:
        request = build(pb.InfoRequest, {"model": model})
        with rpc_errors():
            return self._stub.Info(request, timeout=_seconds(timeout), metadata=self._metadata)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """The same as Client, for asyncio. Create it inside the running event loop."""

    def __init__(
        self, address: str = _ADDRESS, *, api_key: str | None = None, tls: bool | bytes = False
    ) -> None:
        _check_address(address)
        self._metadata = _metadata(api_key)
        self._channel = (
            grpc.aio.secure_channel(address, _trust(tls), _CHANNEL_OPTIONS)
            if tls
            else grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        )
        self._stub = GenerationStub(self._channel)

    async def generate(
        self, input: Input | Inputs, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> pb.GenerateResponse:
        request = await _translate(requests.generate, input, options)
        with rpc_errors():
            return await self._stub.Generate(
                request,
                timeout=_seconds(timeout),
                metadata=self._metadata,
            )

    async def stream(
        self, input: Input | Inputs, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[pb.GenerateStreamResponse, None]:
        request = await _translate(requests.generate, input, options)
        call = self._stub.GenerateStream(
            request, timeout=_seconds(timeout), metadata=self._metadata
        )
        try:
            with rpc_errors():
                async for message in call:
                    for part in split(message):
                        yield part
        finally:
            call.cancel()

    async def tokenize(
        self, input: Input, *, timeout: float | None = None, **options: Unpack[TokenizeOptions]
    ) -> pb.TokenizeResponse:
        request = await _translate(requests.tokenize, input, options)
        with rpc_errors():
            return await self._stub.Tokenize(
                request, timeout=_seconds(timeout), metadata=self._metadata
            )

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
        with rpc_errors():
            reply = await self._stub.Embed(
                request, timeout=_seconds(timeout), metadata=self._metadata
            )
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
        with rpc_errors():
            reply = await self._stub.Rerank(
                request, timeout=_seconds(timeout), metadata=self._metadata
            )
        return pooling.ranking(request, reply)

    async def info(
        self, model: str | None = None, *, timeout: float | None = None
    ) -> pb.InfoResponse:
        request = build(pb.InfoRequest, {"model": model})
        with rpc_errors():
            return await self._stub.Info(
                request, timeout=_seconds(timeout), metadata=self._metadata
            )

    async def close(self) -> None:
        await self._channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _translate(
    translate: Callable[[Any, Mapping[str, Any]], T], input: Any, options: Mapping[str, Any]
) -> T:
    """Reading or encoding an image would block the event loop, so that is done on a thread."""
    if images.has_slow_image(input):
        return await asyncio.to_thread(translate, input, options)
    return translate(input, options)


def _check_address(address: object) -> None:
    if not (isinstance(address, str | bytes) and address):
        raise must_be("address", f'a string such as "{_ADDRESS}"', address)


def _metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    if not api_key:
        return ()
    if not (isinstance(api_key, str) and api_key.isascii() and api_key.isprintable()):
        raise invalid("api_key", "must be a string of printable ASCII, with no newline")
    return (("authorization", f"Bearer {api_key}"),)


def _trust(tls: bool | bytes) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(tls if isinstance(tls, bytes) else None)


def _seconds(timeout: Any) -> float | None:
    if timeout is None:
        return None
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not math.isnan(timeout):
            return min(max(float(timeout), 0.0), _MAX_SECONDS)
    raise must_be("timeout", "a number of seconds", timeout)
