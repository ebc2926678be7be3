"""Runs the calls of a model that pools: embedding, reranking and classifying.

Each function admits, checks and runs one call, or raises `RequestError`. The call counts as one
request, however many inputs it has. Cancelling it drops the inputs that are in no step yet.
"""

import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from shardline_proto import shard_pb2 as pb
from shardline_router.core.errors import ErrorKind, RequestError, invalid
from shardline_router.core.pooling import (
    EMPTY,
    MAX_INPUTS,
    Classification,
    ClassifyRequest,
    Embeddings,
    EmbedRequest,
    Pair,
    PoolRequest,
    Ranked,
    Ranking,
    RerankRequest,
    ScoreRequest,
)
from shardline_router.core.request import ChoiceCounts
from shardline_router.engine.engine import Engine
from shardline_router.replicas.pool_queue import PoolCall
from shardline_router.telemetry.calls import Call
from shardline_router.telemetry.timeline import Timeline
from shardline_router.text import length
from shardline_router.text.pooling import Input, InputEncoder, PoolingFormat, TokenizedInput

T = TypeVar("T")

# Inputs are tokenized in batches of about this cost. That bounds the tokenizer's memory, lets other
# calls' work in between, and stops soon after a cancel.
_BATCH_COST = 32_000
_COST_PER_INPUT = 16
_BYTES_PER_INPUT = 400  # for its objects, beside its tokens and its numbers
_BYTES_PER_SCORE = 300  # as a float, and then in a reply beside its label


async def embed(
    engine: Engine, call: Call, request: EmbedRequest, reply_bytes_per_number: int = 8
) -> Embeddings:
    """`reply_bytes_per_number` is the memory that the API needs to render each number."""
    settings, size = _format(engine, pb.EMBED).settings, engine.model_info.info.pooled_size
    if request.dimensions is not None and not 1 <= request.dimensions <= size:
        raise invalid("dimensions", f"must be from 1 to {size}, the size of this model's vectors")
    dimensions = request.dimensions or min(settings.dimensions or size, size)
    normalize = settings.normalize if request.normalize is None else request.normalize

    def finish(row: "array[float]") -> "array[float]":
        del row[dimensions:]
        if not (normalize and (norm := math.hypot(*row))):
            return row
        return array("f", [number / norm for number in row])

    row_bytes = dimensions * (4 + reply_bytes_per_number)
    return Embeddings(
        *await _run(
            engine, call, "embeddings", request, "inputs", request.inputs, row_bytes, finish
        )
    )


async def rerank(engine: Engine, call: Call, request: RerankRequest) -> Ranking:
    format = _format(engine, pb.CLASSIFY)
    if (num_labels := engine.model_info.info.pooled_size) != 1:
        raise invalid(
            "model", f"has {num_labels} labels, and a reranker has one; use /predict for this model"
        )
    if (request.top_n or 0) < 0:
        raise invalid("top_n", "must not be negative")
    _check_count(engine, "documents", len(request.documents))
    [query] = await _cut(format, call, [request.query], request.max_query_tokens, "query")
    count = request.max_document_tokens or 0
    cuts_ends = request.truncate and request.truncation_side == "right"
    if cuts_ends and count >= _max_tokens(engine, request):
        count = 0  # Truncating cuts more anyway, so the documents need not be tokenized twice.
    documents = await _cut(format, call, request.documents, count, "document")
    if not request.truncate:  # Otherwise the first document would be blamed for a long query.
        limit = length.TokenLimit(_max_tokens(engine, request), "the limit without `truncate`")

        def check_query() -> None:
            length.check_length(format.tokenizer, query, limit, "query")
            limit.check(len(format.tokenizer.encode(query, False)), "query")

        await call.allowance.run(_cost(query), check_query)
    pairs = [Pair(query, document) for document in documents]
    activate = _activation(format, request)
    scores, num_tokens = await _run(
        engine, call, "rerank", request, "documents", pairs, _BYTES_PER_SCORE,
        lambda row: (row[0], activate(row)[0]),
    )  # fmt: skip
    # The logits give the order, as a sigmoid rounds large ones to the same score.
    order = sorted(range(len(scores)), key=lambda index: -scores[index][0])
    best = order[: request.top_n or None]
    return Ranking([Ranked(index, scores[index][1]) for index in best], num_tokens)


async def classify(engine: Engine, call: Call, request: ClassifyRequest) -> Classification:
    format = _format(engine, pb.CLASSIFY)
    labels, activate = format.settings.labels, _activation(format, request)
    row_bytes = len(labels) * _BYTES_PER_SCORE
    return Classification(
        labels,
        *await _run(
            engine, call, "classify", request, "inputs", request.inputs, row_bytes, activate
        ),
    )


def _format(engine: Engine, task: "pb.Task.ValueType") -> PoolingFormat:
    engine.require(task)
    format = engine.model_info.pooling
    assert format
    return format


def _check_count(engine: Engine, field: str, count: int) -> None:
    limit = min(MAX_INPUTS, engine.caps.max_client_batch_size)
    if not count:
        raise invalid(field, EMPTY)
    if count > limit:
        flag = " (--max-client-batch-size)" * (limit < MAX_INPUTS)
        raise invalid(field, f"may have at most {limit} entries{flag}; split them among calls")


def _max_tokens(engine: Engine, request: PoolRequest) -> int:
    limit = engine.model_info.limits.max_input_tokens
    if request.max_tokens is not None and request.max_tokens < 1:
        raise invalid("max_tokens", "must be at least 1")
    return min(request.max_tokens or limit, limit)


async def _cut(
    format: PoolingFormat, call: Call, texts: Sequence[str], count: int | None, kind: str
) -> Sequence[str]:
    """Keeps the first `count` tokens of each text, if there is a count."""
    if not count:
        return texts
    if count < 0:
        raise invalid(f"max_{kind}_tokens", "must not be negative")
    field = "query" if kind == "query" else "documents"
    return await call.allowance.run(
        sum(map(_cost, texts)),
        lambda: [length.first_tokens(format.tokenizer, text, count, field) for text in texts],
    )


async def _run(
    engine: Engine,
    call: Call,
    operation: str,
    request: PoolRequest,
    field: str,
    inputs: Sequence[Input],
    row_bytes: int,
    finish: Callable[["array[float]"], T],
) -> tuple[list[T], int]:
    """Returns what `finish` makes of each input's numbers, and the number of tokens that were read.

    `row_bytes` is the memory that one input's result takes, until the reply is sent.
    """
    _check_count(engine, field, len(inputs))
    size = engine.model_info.info.pooled_size
    async with engine.admit(call, ChoiceCounts(1, 1, 1), request.priority) as ticket:
        with engine.preparing(ticket):
            call.allowance.reserve(len(inputs) * (_BYTES_PER_INPUT + 4 * size + row_bytes))
            tokenized = await _tokenize(engine, call, request, field, inputs)
        # Nothing is awaited between here and `submit`, so no other call can take the capacity.
        pooled = PoolCall(operation, tokenized, ticket.priority, Timeline(call))
        try:
            engine.pool.pool_queue.submit(pooled)
            call.pooling = pooled
            await pooled.ended.wait()
        finally:
            engine.pool.pool_queue.withdraw(pooled)
            pooled.timeline.end()
    if pooled.error:
        raise pooled.error

    def finish_all() -> list[T]:
        rows = [array("f", row) for row in pooled.rows]
        for index, row in enumerate(rows):
            if not math.isfinite(sum(row)):
                reason = "makes the model's activations overflow; try --dtype float32"
                raise RequestError(ErrorKind.FAILED, reason, field, index=index)
        return list(map(finish, rows))

    cost = len(inputs) * (_COST_PER_INPUT + size) // 16
    return await call.allowance.run(cost, finish_all), sum(pooled.lengths)


async def _tokenize(
    engine: Engine, call: Call, request: PoolRequest, field: str, inputs: Sequence[Input]
) -> list[TokenizedInput]:
    """All inputs are checked before any runs, so a call that is refused costs the model nothing."""
    model, max_tokens = engine.model_info, _max_tokens(engine, request)
    format = model.pooling
    assert format
    encoder = await call.allowance.run(
        _cost(request.prompt or ""),
        lambda: InputEncoder(format, request, field, max_tokens, model.vocab_size),
    )
    tokenized: list[TokenizedInput] = []
    for batch, cost in _batches(inputs, _COST_PER_INPUT + len(request.prompt or "")):
        results = await call.allowance.run(cost, partial(encoder.encode, batch, len(tokenized)))
        call.allowance.reserve(4 * sum([len(result.ids) for result in results]))
        tokenized += results
    return tokenized


def _batches(inputs: Sequence[Input], cost_per_input: int) -> Iterator[tuple[Sequence[Input], int]]:
    """Yields each batch with its cost."""
    start = cost = 0
    for end, input in enumerate(inputs, 1):
        cost += cost_per_input + _cost(input)
        if cost >= _BATCH_COST or end == len(inputs):
            yield inputs[start:end], cost
            start, cost = end, 0


def _cost(input: Input) -> int:
    """In the workers' units. The time to tokenize a text follows its bytes, up to 3 a character."""
    if isinstance(input, str):
        return len(input) if input.isascii() else 2 * len(input)
    return sum(map(_cost, input)) if isinstance(input, Pair) else len(input) // 8


def _activation(
    format: PoolingFormat, request: ScoreRequest
) -> Callable[[Sequence[float]], list[float]]:
    settings = format.settings
    if request.raw_scores or (settings.activation == "identity" and not request.probabilities):
        return list
    if settings.activation == "sigmoid" or len(settings.labels) == 1:
        return lambda logits: [_softmax([logit, 0.0])[0] for logit in logits]
    return _softmax


def _softmax(logits: Sequence[float]) -> list[float]:
    largest = max(logits)
    weights = [math.exp(logit - largest) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]
