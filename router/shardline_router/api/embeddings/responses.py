"""The replies of the embedding, reranking and classifying routes."""

import base64
from collections.abc import Iterable
from typing import Any, Literal, NotRequired

from pydantic_core import to_json
from typing_extensions import TypedDict

from shardline_router.core import pooling


class EmbeddingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(TypedDict):
    id: str
    object: Literal["list"]
    model: str
    usage: EmbeddingUsage
    data: list[Embedding]


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, Any]]


class Reranked(TypedDict):
    id: str
    model: str
    usage: EmbeddingUsage
    results: list[RerankResult]


class TeiRank(TypedDict):
    index: int
    score: float
    text: NotRequired[str]


class TeiPrediction(TypedDict):
    label: str
    score: float


class TeiError(TypedDict):
    error: str
    error_type: str


def embedding_list(id: str, model: str, result: pooling.Embeddings, as_base64: bool) -> bytes:
    head = {"id": id, "object": "list", "model": model, "usage": _usage(result.prompt_tokens)}
    entries = (
        Embedding(
            object="embedding",
            index=index,
            embedding=base64.b64encode(vector).decode() if as_base64 else vector.tolist(),
        )
        for index, vector in enumerate(result.vectors)
    )
    return b'%b,"data":[%b]}' % (to_json(head)[:-1], _joined(entries))


def tei_vectors(result: pooling.Embeddings) -> bytes:
    return b"[%b]" % _joined(vector.tolist() for vector in result.vectors)


def reranked(
    id: str, model: str, ranking: pooling.Ranking, documents: list[str | dict[str, Any]] | None
) -> bytes:
    results = [RerankResult(index=index, relevance_score=score) for index, score in ranking.results]
    if documents is not None:
        for result in results:
            document = documents[result["index"]]
            result["document"] = {"text": document} if isinstance(document, str) else document
    usage = _usage(ranking.prompt_tokens)
    return to_json(Reranked(id=id, model=model, usage=usage, results=results), inf_nan_mode="null")


def tei_ranks(ranking: pooling.Ranking, texts: list[str] | None) -> bytes:
    ranks = [TeiRank(index=index, score=score) for index, score in ranking.results]
    if texts is not None:
        for rank in ranks:
            rank["text"] = texts[rank["index"]]
    return to_json(ranks)


def tei_predictions(result: pooling.Classification, is_batch: bool) -> bytes:
    def best_first(scores: list[float]) -> list[TeiPrediction]:
        pairs = sorted(zip(result.labels, scores, strict=True), key=lambda pair: -pair[1])
        return [TeiPrediction(label=label, score=score) for label, score in pairs]

    predictions = _joined(map(best_first, result.scores))
    return b"[%b]" % predictions if is_batch else predictions


def _usage(num_tokens: int) -> EmbeddingUsage:
    return {"prompt_tokens": num_tokens, "total_tokens": num_tokens}


def _joined(entries: Iterable[object]) -> bytes:
    """Renders one entry at a time, so that neither the GIL nor its floats are held for long."""
    return b",".join(to_json(entry) for entry in entries)
