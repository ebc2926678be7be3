"""`LLM`, which runs a model for one Python program."""

import contextlib
import functools
import heapq
import numbers
import os
import weakref
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias, Unpack

import grpc
from tqdm import tqdm

from shardline._client import pooling, requests
from shardline._client.errors import ShardlineError, invalid, must_be, rpc_errors
from shardline._client.fields import as_list, is_model
from shardline._client.options import EmbedOptions, Input, Options
from shardline._errors import CommandError
from shardline._offline import calls, prefixes
from shardline._offline.calls import Call
from shardline._offline.server import PrivateServer
from shardline_proto import generation_pb2 as pb
from shardline_proto.generation_pb2_grpc import GenerationStub

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
_LARGEST_FIRST = 16  # so that a prompt which is too long fails at once, and not hours later
_TEXTS_PER_CALL = 32
_Each: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None


class LLM:
    """Starts a private server for a model. `flags` are those of `shardline serve`, or vLLM's.

    The server stops on `close`, at the end of a `with` block, or when the object or the program
    is gone. Whatever fails raises ShardlineError.

    Each method takes one input and returns its result, or takes any number and returns a list in
    the same order. Keywords are the options of `Client`. `options` adds to them: a dict for all
    inputs, or a list with one for each. The first input that fails ends the call, unless
    `return_exceptions` puts its error in the list instead. After an error or an interrupt,
    `partial_results` has what that call had finished, and None for the rest.
    """

    def __init__(self, model_id: str | os.PathLike[str] | None = None, **flags: object) -> None:
        self.partial_results: list[Any] = []
        try:
            self._server = PrivateServer({"model_id": model_id, **flags})
        except CommandError as error:
            raise ShardlineError(grpc.StatusCode.FAILED_PRECONDITION, str(error)) from None
        channel = grpc.insecure_channel(self._server.grpc_address, _CHANNEL_OPTIONS)
        self._stub = GenerationStub(channel)
        self._metadata = (("authorization", f"Bearer {self._server.key}"),)
        self._stop = weakref.finalize(self, self._server.close)
        self._channel = channel
        with rpc_errors():
            self._limits = self._stub.Info(pb.InfoRequest(), metadata=self._metadata).limits

    def generate(
        self,
        input: Input | Iterable[Input],
        options: _Each = None,
        *,
        progress: bool = True,
        return_exceptions: bool = False,
        **shared: Unpack[Options],
    ) -> Any:
        """Continues text or token ids, or answers messages. A result is a `GenerateResponse`."""
        return self._run(_generation, input, options, shared, progress, return_exceptions)

    def chat(
        self,
        input: Input | Iterable[Input],
        options: _Each = None,
        *,
        progress: bool = True,
        return_exceptions: bool = False,
        **shared: Unpack[Options],
    ) -> Any:
        """Like `generate`, but a text is a user's message, and so gets the chat template."""
        return self._run(_chat, input, options, shared, progress, return_exceptions)

    def embed(
        self,
        input: str | Sequence[int] | Iterable[str | Sequence[int]],
        options: _Each = None,
        *,
        progress: bool = True,
        return_exceptions: bool = False,
        **shared: Unpack[EmbedOptions],
    ) -> Any:
        """Embeds text or token ids. A result is a list of floats."""
        return self._run(_embedding, input, options, shared, progress, return_exceptions)

    def close(self) -> None:
        self._stop()
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self,
        translate: Callable[[Any, Mapping[str, Any]], Any],
        input: Any,
        options: _Each,
        shared: Mapping[str, Any],
        progress: bool,
        return_exceptions: bool,
    ) -> Any:
        self._check()
        inputs, is_list = _inputs(input)
        each = _each(options, len(inputs))
        results: list[Any] = [None] * len(inputs)
        self.partial_results = results

        def fail(index: int, error: ShardlineError) -> None:
            results[index] = error = _naming(index, error) if is_list else error
            if not return_exceptions:
                results[index] = None
                raise error from None

        todo = []
        for index, (entry, own) in enumerate(zip(inputs, each, strict=True)):
            try:
                todo.append(Call(index, translate(entry, {**shared, **own})))
            except ShardlineError as error:
                fail(index, error)
        embeds = translate is _embedding
        method: Any = self._stub.Embed if embeds else self._stub.Generate
        size = min(_TEXTS_PER_CALL, self._limits.max_client_batch_size)
        outcomes = calls.run(
            functools.partial(method.future, metadata=self._metadata),
            _grouped(todo, size) if embeds else _ordered(todo),
            self._limits.max_concurrent_requests,
            self._check,
        )
        bar = tqdm(total=len(todo), unit="input", smoothing=0, disable=not (progress and is_list))
        with bar, contextlib.closing(outcomes):
            for call, outcome in outcomes:
                if isinstance(outcome, ShardlineError):
                    fail(call.index, outcome)
                else:
                    values = pooling.vectors(outcome, True) if embeds else [outcome]
                    for part, value in zip(call.parts or [call], values, strict=True):
                        results[part.index] = value
                bar.update(len(call.parts) or 1)
        self.partial_results = []
        return results if is_list else results[0]

    def _check(self) -> None:
        if not self._stop.alive:
            raise ShardlineError(grpc.StatusCode.FAILED_PRECONDITION, "this LLM has been closed")
        try:
            self._server.check()
        except CommandError as error:
            raise ShardlineError(grpc.StatusCode.UNAVAILABLE, str(error)) from None


def _inputs(input: Any) -> tuple[list[Any], bool]:
    """Also returns whether they came as a list of inputs, rather than as one."""
    if isinstance(input, str | bytes | pb.Chat):
        return [input], False
    entries = as_list(input, "input", "text, token ids or messages, or a list of those")
    parts_of_one = numbers.Integral, Mapping, pb.ChatMessage
    if entries and (isinstance(entries[0], parts_of_one) or is_model(entries[0])):
        return [entries], False
    return entries, True


def _each(options: _Each, count: int) -> list[Mapping[str, Any]]:
    if options is None or isinstance(options, Mapping):
        return [options or {}] * count
    each = as_list(options, "options", "a dict, or a list with a dict for each input")
    if len(each) != count:
        raise invalid("options", f"has {len(each)} entries, for {count} inputs")
    for index, own in enumerate(each):
        if not isinstance(own, Mapping | None):
            raise must_be(f"options[{index}]", "a dict", own)
    return [own or {} for own in each]


def _naming(index: int, error: ShardlineError) -> ShardlineError:
    return ShardlineError(
        error.code,
        f"input {index}: {error.message}",
        reason=error.reason,
        field=error.field,
        index=index,
        request_id=error.request_id,
    )


def _generation(input: Any, options: Mapping[str, Any]) -> pb.GenerateRequest:
    request = requests.generate(input, options)
    # Each byte would pass for a token id.
    if isinstance(input, bytes) or request.HasField("inputs"):
        raise must_be("input", "text, a list of token ids or a list of messages", input)
    return request


def _chat(input: Any, options: Mapping[str, Any]) -> pb.GenerateRequest:
    messages = [{"role": "user", "content": input}] if isinstance(input, str) else input
    if not (request := _generation(messages, options)).HasField("chat"):
        raise must_be("input", "text or a list of messages", input)
    return request


def _embedding(input: Any, options: Mapping[str, Any]) -> pb.EmbedRequest:
    request, is_list = pooling.embed_request(input, options)
    if is_list:
        raise must_be("input", "text or a list of token ids", input)
    return request


def _largest_first(todo: list[Call]) -> list[Call]:
    largest = heapq.nlargest(_LARGEST_FIRST, todo, key=lambda call: call.request.ByteSize())
    taken = {call.index for call in largest}
    return largest + [call for call in todo if call.index not in taken]


def _ordered(todo: list[Call]) -> list[Call]:
    def prefix(call: Call) -> bytes:
        request = call.request
        texts = [request.prompt, *(tool.name for tool in request.chat.tools)]
        for message in request.chat.messages:
            texts += message.role, message.content, *(part.text for part in message.parts)
        ids = array("i", request.token_ids.ids).tobytes()
        return prefixes.sort_key("".join(texts).encode() + ids)

    return [
        Call(call.index, call.request, max(1, call.request.n, call.request.best_of))
        for call in _largest_first(sorted(todo, key=prefix))
    ]


def _grouped(todo: list[Call], size: int) -> list[Call]:
    """Joins texts with the same options, as a call costs more than a small model takes for one."""
    by_options: dict[bytes, list[Call]] = {}
    for call in _largest_first(todo):
        settings = pb.EmbedRequest()
        settings.CopyFrom(call.request)
        settings.ClearField("inputs")
        by_options.setdefault(settings.SerializeToString(), []).append(call)
    groups = []
    for alike in by_options.values():
        for start in range(0, len(alike), size):
            parts, request = tuple(alike[start : start + size]), pb.EmbedRequest()
            for part in parts:
                request.MergeFrom(part.request)
            groups.append(Call(parts[0].index, request, parts=parts))
    return groups
