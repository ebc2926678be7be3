"""The handlers of the embedding, reranking and classifying routes, and the form of TEI's errors."""

import functools
from collections.abc import Callable
from dataclasses import replace

from shardline_proto import shard_pb2 as pb
from shardline_router.api.embeddings import responses
from shardline_router.api.embeddings.requests import (
    EmbeddingsBody,
    PoolBody,
    PredictBody,
    RerankBody,
    TeiEmbedBody,
    TeiRerankBody,
)
from shardline_router.api.http.endpoint import Operation
from shardline_router.api.http.response import ErrorFormat, ResponseWriter
from shardline_router.api.openai.routes import OPENAI
from shardline_router.api.options import ApiOptions
from shardline_router.api.translation import json_object, run_request_work
from shardline_router.core.errors import ErrorKind, RequestError, renaming_fields
from shardline_router.core.pooling import EMPTY, Embeddings
from shardline_router.engine import pooling
from shardline_router.engine.engine import Engine
from shardline_router.engine.models import Models
from shardline_router.telemetry.calls import Call

# A number's text, which is held twice while the reply is put together.
_BYTES_PER_NUMBER = {"float": 2 * 22, "base64": 2 * 6}
_TEI_ERRORS = {
    ErrorKind.UNAUTHENTICATED: (401, "Validation"),
    ErrorKind.NOT_FOUND: (404, "Validation"),
    ErrorKind.TOO_LARGE: (413, "Validation"),
    ErrorKind.OVERLOADED: (429, "Overloaded"),
    ErrorKind.FAILED: (424, "Backend"),
    ErrorKind.UNAVAILABLE: (503, "Unhealthy"),
}


def _tei_error(error: RequestError) -> tuple[responses.TeiError, int]:
    if error.kind in _TEI_ERRORS:
        status, kind = _TEI_ERRORS[error.kind]
    elif error.reason == EMPTY:
        status, kind = 400, "Empty"
    else:  # A 422 means that the input is at fault, and not the JSON or the choice of model.
        status, kind = 400 if error.field in (None, "model") else 422, "Validation"
    return {"error": str(error), "error_type": kind}, status


TEI = ErrorFormat("TEI", _tei_error, responses.TeiError)


class EmbeddingRoutes:
    def __init__(self, models: Models, _: ApiOptions) -> None:
        self._models = models

    def operations(self) -> list[Operation]:
        post = functools.partial(Operation, "POST", generates=True)
        rerank = "Orders documents by their relevance to a query."
        predictions = list[responses.TeiPrediction]
        return [
            post(
                "/v1/embeddings", "Embeds texts.", self._embeddings, OPENAI, EmbeddingsBody,
                responses.EmbeddingList,
            ),
            post("/v1/rerank", rerank, self._rerank, OPENAI, RerankBody, responses.Reranked),
            post("/v2/rerank", rerank, self._rerank, OPENAI, RerankBody, responses.Reranked),
            post(
                "/embed", "Embeds texts, as TEI does.", self._tei_embed, TEI, TeiEmbedBody,
                list[list[float]],
            ),
            post(
                "/rerank", "Reranks as TEI does, or as /v1/rerank if the body has `documents`.",
                self._either_rerank,
                replace(TEI, error_schema=TEI.error_schema | OPENAI.error_schema),
                TeiRerankBody | RerankBody, list[responses.TeiRank] | responses.Reranked,
            ),
            post(
                "/predict", "Scores a classifier's labels, as TEI does.", self._predict, TEI,
                PredictBody, predictions | list[predictions],
            ),
        ]  # fmt: skip

    async def _embeddings(self, raw: bytes, response: ResponseWriter) -> None:
        call = response.call
        body = await EmbeddingsBody.read(raw, call)
        engine = self._models.pick(call, body.model, pb.EMBED)
        with renaming_fields(**body.field_names):
            bytes_per_number = _BYTES_PER_NUMBER[body.encoding_format]
            result = await pooling.embed(engine, call, body.request(), bytes_per_number)
        id, as_base64 = f"embd-{call.id}", body.encoding_format == "base64"
        await _reply(
            response,
            _rendering_cost(result) // (16 if as_base64 else 1),
            lambda: responses.embedding_list(id, engine.model_id, result, as_base64),
        )

    async def _tei_embed(self, raw: bytes, response: ResponseWriter) -> None:
        call = response.call
        body = await TeiEmbedBody.read(raw, call)
        engine = self._models.pick(call, body.model, pb.EMBED)
        with renaming_fields(**body.field_names):
            result = await pooling.embed(engine, call, body.request(), _BYTES_PER_NUMBER["float"])
        await _reply(response, _rendering_cost(result), lambda: responses.tei_vectors(result))

    async def _rerank(self, raw: bytes, response: ResponseWriter) -> None:
        call = response.call
        body = await RerankBody.read(raw, call)
        engine = self._classifier(call, body, reranks=True)
        with renaming_fields(**body.field_names):
            ranking = await pooling.rerank(engine, call, await run_request_work(call, body.request))
        id, documents = f"rerank-{call.id}", body.documents if body.return_documents else None
        render = functools.partial(responses.reranked, id, engine.model_id, ranking, documents)
        await response.json(await run_request_work(call, render))

    async def _either_rerank(self, raw: bytes, response: ResponseWriter) -> None:
        """vLLM has Cohere's form at this path, and LiteLLM calls it there."""
        call = response.call
        if await run_request_work(call, lambda: "documents" in json_object(raw)):
            response.error_format = OPENAI
            return await self._rerank(raw, response)
        body = await TeiRerankBody.read(raw, call)
        engine = self._classifier(call, body, reranks=True)
        with renaming_fields(**body.field_names):
            ranking = await pooling.rerank(engine, call, body.request())
        texts = body.texts if body.return_text else None
        await response.json(
            await run_request_work(call, lambda: responses.tei_ranks(ranking, texts))
        )

    async def _predict(self, raw: bytes, response: ResponseWriter) -> None:
        call = response.call
        body = await PredictBody.read(raw, call)
        engine = self._classifier(call, body, reranks=False)
        with renaming_fields(**body.field_names):
            request = await run_request_work(call, body.request)
            result = await pooling.classify(engine, call, request)
        cost = len(result.scores) * len(result.labels)
        await _reply(response, cost, lambda: responses.tei_predictions(result, body.is_batch))

    def _classifier(self, call: Call, body: PoolBody, reranks: bool) -> Engine:
        """With no name, reranking prefers a model that has one label, and /predict any other."""
        preferred = (
            engine.model_id
            for engine in self._models
            if (model := engine.pool.model_info)
            and engine.task == pb.CLASSIFY
            and (model.info.pooled_size == 1) == reranks
        )
        return self._models.pick(call, body.model or next(preferred, None), pb.CLASSIFY)


def _rendering_cost(result: Embeddings) -> int:
    """For vectors as decimal numbers."""
    return len(result.vectors) * (32 + len(result.vectors[0]) // 8)


async def _reply(response: ResponseWriter, cost: int, render: Callable[[], bytes]) -> None:
    await response.json(await response.call.allowance.run(cost, render))
