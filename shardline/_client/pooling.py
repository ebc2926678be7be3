"""The requests and the results of `embed` and `rerank`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardline._client.errors import must_be, naming_input
from shardline._client.fields import as_list, build, set_field, unknown
from shardline._client.options import EmbedOptions, RerankOptions
from shardline._client.requests import is_input
from shardline_proto import generation_pb2 as pb

_ONE_INPUT = "text or a list of token ids"


@dataclass(frozen=True)
class Ranked:
    """One result of `rerank`. `index` is the document's position in the list that was given."""

    index: int
    score: float
    document: str


def embed_request(input: Any, options: Mapping[str, Any]) -> tuple[pb.EmbedRequest, bool]:
    """Also returns whether `input` is a list of inputs."""
    request = build(pb.EmbedRequest, _checked(options, EmbedOptions))
    if not isinstance(input, str):
        input = _entries(input, "input", f"{_ONE_INPUT}, or a list of those")
        if not input or is_input(input[0]):
            for index, entry in enumerate(input):
                with naming_input(index):
                    _set_input(request.inputs.add(), entry, f"input[{index}]")
            return request, True
    _set_input(request.inputs.add(), input, "input")
    return request, False


def vectors(reply: pb.EmbedResponse, is_batch: bool) -> list[Any]:
    rows = [embedding.values[:] for embedding in reply.embeddings]
    return rows if is_batch else rows[0]


def rerank_request(query: Any, documents: Any, options: Mapping[str, Any]) -> pb.RerankRequest:
    request = build(pb.RerankRequest, _checked(options, RerankOptions))
    _set_text(request, "query", query, "query")
    for index, document in enumerate(_entries(documents, "documents", "a list of strings")):
        with naming_input(index):
            _set_text(request, "documents", document, f"documents[{index}]")
    return request


def ranking(request: pb.RerankRequest, reply: pb.RerankResponse) -> list[Ranked]:
    return [Ranked(r.index, r.score, request.documents[r.index]) for r in reply.results]


def _checked(options: Mapping[str, Any], known: Any) -> Mapping[str, Any]:
    for name in options:
        if name not in known.__annotations__:
            raise unknown(name, known.__annotations__, "")
    return options


def _entries(value: Any, path: str, expected: str) -> list[Any]:
    if isinstance(value, bytes | bytearray):  # Each byte would pass for a token id.
        raise must_be(path, expected, value)
    return as_list(value, path, expected)


def _set_input(input: pb.EmbedInput, value: Any, path: str) -> None:
    if isinstance(value, str):
        set_field(input, "text", value, path)
    else:
        input.token_ids.SetInParent()
        set_field(input.token_ids, "ids", _entries(value, path, _ONE_INPUT), path)


def _set_text(request: pb.RerankRequest, name: str, value: Any, path: str) -> None:
    if not isinstance(value, str):
        raise must_be(path, "a string", value)
    set_field(request, name, value, path)
