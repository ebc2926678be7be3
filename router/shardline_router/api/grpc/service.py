"""The `Generation` service of generation.proto."""

import contextlib
import functools
import weakref
from collections.abc import AsyncIterator, Sequence

from shardline_proto import generation_pb2 as pb
from shardline_proto import shard_pb2
from shardline_router.api.grpc import requests
from shardline_router.api.grpc.dispatch import Responses, Rpc
from shardline_router.api.grpc.info import InfoRpcs
from shardline_router.api.grpc.pooling import PoolingRpcs
from shardline_router.api.grpc.render import GrpcRenderer, StreamTotals
from shardline_router.api.options import ApiOptions
from shardline_router.api.translation import run_request_work
from shardline_router.core.reply import select_best
from shardline_router.engine.engine import Engine
from shardline_router.engine.models import Models
from shardline_router.generation.job import Job
from shardline_router.telemetry.calls import Call

_WORK_PER_TOKEN = 3  # Building a message takes about three times as long as writing JSON.
# gRPC completes our writes and the shards' results in one queue. Unless writes are paced, a busy
# router would alternate between one step and one write for each stream, and never coalesce.
_COALESCED_WRITE_WEIGHT = 32


class GenerationService:
    def __init__(self, models: Models, options: ApiOptions) -> None:
        self._models, self._options = models, options
        # A renderer caches its model's tokens, and goes when that model is unloaded.
        self._renderers = weakref.WeakKeyDictionary[Engine, GrpcRenderer]()

    def rpcs(self) -> list[Rpc]:
        return [
            Rpc("Generation/Generate", pb.GenerateRequest, self._generate, generates=True),
            Rpc("Generation/GenerateStream", pb.GenerateRequest, self._stream, generates=True),
            Rpc("Generation/ResumeStream", pb.ResumeRequest, self._resume, generates=True),
            Rpc("Generation/Tokenize", pb.TokenizeRequest, self._tokenize),
            *PoolingRpcs(self._models).rpcs(),
            *InfoRpcs(self._models, self._options).rpcs(),
        ]

    def _pick(
        self, call: Call, name: str, task: "shard_pb2.Task.ValueType | None"
    ) -> tuple[Engine, GrpcRenderer]:
        engine = self._models.pick(call, name, task)
        if engine not in self._renderers:
            self._renderers[engine] = GrpcRenderer(engine.tokenizer)
        return engine, self._renderers[engine]

    async def _generate(self, request: pb.GenerateRequest, call: Call) -> Responses:
        engine, renderer = self._pick(call, request.model, shard_pb2.GENERATE)
        async with self._submit(engine, request, call, stream=False) as job:
            replies = await job.replies()
        _, n, best_of = requests.counts(request)

        def render() -> bytes:
            return renderer.response(job, select_best(replies, best_of, n), best_of)

        yield [await call.allowance.run(_WORK_PER_TOKEN * job.cost, render)]

    def _resume(self, message: pb.ResumeRequest, call: Call) -> Responses:
        return self._stream(message.request, call, message.received)

    async def _stream(
        self, request: pb.GenerateRequest, call: Call, received: Sequence[pb.Received] = ()
    ) -> Responses:
        engine, renderer = self._pick(call, request.model, shard_pb2.GENERATE)
        async with self._submit(engine, request, call, stream=True, received=received) as job:
            totals = StreamTotals(job, requests.counts(request).best_of)
            async for batch in job.batches(_COALESCED_WRITE_WEIGHT if request.coalesce else 0):
                cost = _WORK_PER_TOKEN * sum([event.cost for event in batch])
                render = functools.partial(
                    renderer.stream_responses, job, batch, request.coalesce, totals
                )
                yield await call.allowance.run(cost, render)

    @contextlib.asynccontextmanager
    async def _submit(
        self,
        engine: Engine,
        message: pb.GenerateRequest,
        call: Call,
        stream: bool,
        received: Sequence[pb.Received] = (),
    ) -> AsyncIterator[Job]:
        model_adapters = engine.adapters_for_model(message.model)
        with requests.blaming_inputs(message):
            async with engine.generate(
                call,
                requests.counts(message),
                lambda: requests.requests(message, model_adapters, stream, received),
                stream,
                priority=message.priority,
            ) as job:
                yield job

    async def _tokenize(self, request: pb.TokenizeRequest, call: Call) -> Responses:
        engine, renderer = self._pick(call, request.model, None)
        add_special_tokens = (
            request.add_special_tokens if request.HasField("add_special_tokens") else None
        )
        suffix = request.suffix if request.HasField("suffix") else None
        with engine.admit_tokenize_call(call) as limit:
            input = await run_request_work(call, lambda: requests.input(request, suffix))
            ids, text = await engine.input_processor.tokenize(
                input, add_special_tokens, call, limit
            )
            render = functools.partial(renderer.tokenize_response, ids, text)
            response = await call.allowance.run(_WORK_PER_TOKEN * len(ids), render)
        yield [response]
