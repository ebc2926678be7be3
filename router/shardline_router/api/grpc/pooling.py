"""`Embed` and `Rerank`."""

from google.protobuf.wrappers_pb2 import BytesValue

from shardline_proto import generation_pb2 as pb
from shardline_proto import shard_pb2
from shardline_router.api.grpc.dispatch import Responses, Rpc
from shardline_router.api.grpc.requests import token_ids
from shardline_router.api.translation import run_request_work
from shardline_router.core.errors import ErrorKind, RequestError
from shardline_router.core.pooling import Embeddings, EmbedRequest, Ranking, RerankRequest
from shardline_router.engine import pooling
from shardline_router.engine.models import Models
from shardline_router.telemetry.calls import Call

_BYTES_PER_NUMBER = 12  # in its vector's message, in the whole reply, and in gRPC's copy of that
_WORK_PER_RESULT = 3


class PoolingRpcs:
    def __init__(self, models: Models) -> None:
        self._models = models

    def rpcs(self) -> list[Rpc]:
        return [
            Rpc("Generation/Embed", pb.EmbedRequest, self._embed, generates=True),
            Rpc("Generation/Rerank", pb.RerankRequest, self._rerank, generates=True),
        ]

    async def _embed(self, message: pb.EmbedRequest, call: Call) -> Responses:
        engine = self._models.pick(call, message.model, shard_pb2.EMBED)
        request = await run_request_work(call, lambda: _embed_request(message))
        result = await pooling.embed(engine, call, request, _BYTES_PER_NUMBER)
        cost = _WORK_PER_RESULT * len(result.vectors)
        yield [await call.allowance.run(cost, lambda: _embed_response(result))]

    async def _rerank(self, message: pb.RerankRequest, call: Call) -> Responses:
        engine = self._models.pick(call, message.model, shard_pb2.CLASSIFY)
        request = await run_request_work(call, lambda: _rerank_request(message))
        ranking = await pooling.rerank(engine, call, request)
        cost = _WORK_PER_RESULT * len(ranking.results)
        yield [await call.allowance.run(cost, lambda: _rerank_response(ranking))]


def _embed_request(message: pb.EmbedRequest) -> EmbedRequest:
    return EmbedRequest(
        [_input(input, index) for index, input in enumerate(message.inputs)],
        dimensions=message.dimensions if message.HasField("dimensions") else None,
        normalize=message.normalize if message.HasField("normalize") else None,
        truncate=message.truncate,
        prompt_name=message.prompt_name if message.HasField("prompt_name") else None,
        priority=message.priority,
    )


def _input(input: pb.EmbedInput, index: int) -> str | list[int]:
    if input.HasField("text"):
        return input.text
    if input.HasField("token_ids"):
        return token_ids(input.token_ids.ids)
    raise RequestError(ErrorKind.INVALID, "needs `text` or `token_ids`", "inputs", index=index)


def _rerank_request(message: pb.RerankRequest) -> RerankRequest:
    return RerankRequest(
        message.query,
        list(message.documents),
        top_n=message.top_n,
        raw_scores=message.raw_scores,
        truncate=message.truncate,
        prompt_name=message.prompt_name if message.HasField("prompt_name") else None,
        priority=message.priority,
    )


def _embed_response(result: Embeddings) -> bytes:
    """Serializes an `EmbedResponse`, without making a Python float of each number.

    On the wire, packed floats and a nested message both look like a field of bytes. `values` and
    `embeddings` are each field 1, and concatenated messages merge.
    """
    embeddings = [_as_field_1(_as_field_1(vector.tobytes())) for vector in result.vectors]
    rest = pb.EmbedResponse(usage=pb.Usage(prompt_tokens=result.prompt_tokens))
    return b"".join([*embeddings, rest.SerializeToString()])


def _as_field_1(data: bytes) -> bytes:
    return BytesValue(value=data).SerializeToString()


def _rerank_response(ranking: Ranking) -> bytes:
    results = (pb.RankedDocument(index=index, score=score) for index, score in ranking.results)
    usage = pb.Usage(prompt_tokens=ranking.prompt_tokens)
    return pb.RerankResponse(results=results, usage=usage).SerializeToString()
