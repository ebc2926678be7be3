"""Clients for the gRPC API. Replies are the messages of `shardline_proto.generation_pb2`."""

import contextlib
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from typing import Any, Required, Self, TypeAlias, TypedDict, Unpack

import grpc

from shardline_proto import generation_pb2 as pb
from shardline_proto.generation_pb2_grpc import GenerationStub

__all__ = ["Adapter", "AsyncClient", "Client", "Message", "Options", "ShardlineError"]

_ADDRESS = "localhost:50051"
_CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1)]


class Message(TypedDict):
    role: str
    content: str


class Adapter(TypedDict, total=False):
    """One adapter of a request. AdapterUse in generation.proto explains the fields."""

    name: Required[str]
    weight: float
    first_layer: int
    last_layer: int


_Input: TypeAlias = str | Sequence[int] | Sequence[Message] | pb.Chat | pb.Inputs


class Options(TypedDict, total=False):
    """The fields of GenerateRequest; generation.proto explains each."""

    model: str
    add_special_tokens: bool
    max_tokens: int
    min_tokens: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    include_stop: bool
    skip_special_tokens: bool
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    seed: int
    top_logprobs: int
    prompt_logprobs: bool
    suffix: str
    adapters: Sequence[Adapter]
    freeze_scalings_after: int
    scalings: bool
    constraint: pb.Constraint | Mapping[str, Any]
    n: int
    best_of: int
    priority: int
    truncate: int
    relative_frequency: bool
    processed_logprobs: bool
    coalesce: bool


class ShardlineError(Exception):
    """A call failed. generation.proto says what each status `code` means."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = code, message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


class Client:
    """A blocking client, which threads may share. A call that fails raises ShardlineError.

    An `input` is text, token ids or chat messages. `timeout` limits the whole call, in seconds.
    `tls` is True to trust the system's CAs, or the PEM certificate of the one CA to trust.
    """

    def __init__(
        self, address: str = _ADDRESS, *, api_key: str | None = None, tls: bool | bytes = False
    ) -> None:
        self._metadata = _metadata(api_key)
        self._channel = (
            grpc.secure_channel(address, _trust(tls), _CHANNEL_OPTIONS)
            if tls
            else grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        )
        self._stub = GenerationStub(self._channel)

    def generate(
        self, input: _Input, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> pb.GenerateResponse:
        with _errors():
            return self._stub.Generate(
                _generate(input, options), timeout=timeout, metadata=self._metadata
            )

    def stream(
        self, input: _Input, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[pb.GenerateStreamResponse, None, None]:
        """Yields one message per token, even with `coalesce`. Closing it cancels the request."""
        call = self._stub.GenerateStream(
            _generate(input, options), timeout=timeout, metadata=self._metadata
        )
        try:
            with _errors():
                for message in call:
                    yield from _split(message)
        finally:
            call.cancel()

    def tokenize(
        self, input: _Input, *, add_special_tokens: bool | None = None, timeout: float | None = None
    ) -> pb.TokenizeResponse:
        request = pb.TokenizeRequest(**_input(input), add_special_tokens=add_special_tokens)
        with _errors():
            return self._stub.Tokenize(request, timeout=timeout, metadata=self._metadata)

    def info(self, *, timeout: float | None = None) -> pb.InfoResponse:
        with _errors():
            return self._stub.Info(pb.InfoRequest(), timeout=timeout, metadata=self._metadata)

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
        self._metadata = _metadata(api_key)
        self._channel = (
            grpc.aio.secure_channel(address, _trust(tls), _CHANNEL_OPTIONS)
            if tls
            else grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        )
        self._stub = GenerationStub(self._channel)

    async def generate(
        self, input: _Input, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> pb.GenerateResponse:
        with _errors():
            return await self._stub.Generate(
                _generate(input, options), timeout=timeout, metadata=self._metadata
            )

    async def stream(
        self, input: _Input, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[pb.GenerateStreamResponse, None]:
        call = self._stub.GenerateStream(
            _generate(input, options), timeout=timeout, metadata=self._metadata
        )
        try:
            with _errors():
                async for message in call:
                    for part in _split(message):
                        yield part
        finally:
            call.cancel()

    async def tokenize(
        self, input: _Input, *, add_special_tokens: bool | None = None, timeout: float | None = None
    ) -> pb.TokenizeResponse:
        request = pb.TokenizeRequest(**_input(input), add_special_tokens=add_special_tokens)
        with _errors():
            return await self._stub.Tokenize(request, timeout=timeout, metadata=self._metadata)

    async def info(self, *, timeout: float | None = None) -> pb.InfoResponse:
        with _errors():
            return await self._stub.Info(pb.InfoRequest(), timeout=timeout, metadata=self._metadata)

    async def close(self) -> None:
        await self._channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {api_key}"),) if api_key else ()


def _trust(tls: bool | bytes) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(tls if isinstance(tls, bytes) else None)


@contextlib.contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise ShardlineError(error.code(), error.details() or "") from None


def _split(message: pb.GenerateStreamResponse) -> list[pb.GenerateStreamResponse]:
    """Returns the messages that were coalesced into this one."""
    if not message.following:
        return [message]
    following = list(message.following)
    message.ClearField("following")
    return [message, *following]


def _generate(input: _Input, options: Options) -> pb.GenerateRequest:
    fields: dict[str, Any] = {**_input(input), **options}
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    return pb.GenerateRequest(**fields)


def _input(input: _Input) -> dict[str, Any]:
    if isinstance(input, str):
        return {"prompt": input}
    if isinstance(input, pb.Chat):
        return {"chat": input}
    if isinstance(input, pb.Inputs):
        return {"inputs": input}
    if len(input) and isinstance(input[0], Mapping):
        return {"chat": {"messages": input}}
    return {"token_ids": {"ids": input}}
