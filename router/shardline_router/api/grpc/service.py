"""The `Generation` service of generation.proto."""

import contextlib
import functools
from collections.abc import AsyncIterator
from importlib.metadata import version

from shardline_proto import generation_pb2 as pb
from shardline_router.api.grpc import requests
from shardline_router.api.grpc.dispatch import Responses, Rpc
from shardline_router.api.grpc.render import GrpcRenderer, StreamTotals, adapter_message
from shardline_router.api.options import ApiOptions
from shardline_router.api.translation import run_request_work
from shardline_router.core.reply import select_best
from shardline_router.engine.engine import Engine
from shardline_router.generation.job import Job
from shardline_router.telemetry.calls import Call

_WORK_PER_TOKEN = 3  # Building a message takes about three times as long as writing JSON.
# gRPC completes our writes and the shards' results in one queue. Unless writes are paced, a busy
# router would alternate between one step and one write for each stream, and never coalesce.
_COALESCED_WRITE_WEIGHT = 32


class GenerationService:
    def __init__(self, engine: Engine, options: ApiOptions) -> None:
        self._engine = engine
        self._options = options
        self._renderer = GrpcRenderer(engine.tokenizer)
        self._version = version("shardline")

    def rpcs(self) -> list[Rpc]:
        return [
            Rpc("Generation/Generate", pb.GenerateRequest, self._generate, generates=True),
            Rpc("Generation/GenerateStream", pb.GenerateRequest, self._stream, generates=True),
            Rpc("Generation/Tokenize", pb.TokenizeRequest, self._tokenize),
            Rpc("Generation/Info", pb.InfoRequest, self._info, logged=False),
        ]

    async def _generate(self, request: pb.GenerateRequest, call: Call) -> Responses:
        async with self._submit(request, call, stream=False) as job:
            replies = await job.replies()
        _, n, best_of = requests.counts(request)

        def render() -> bytes:
            return self._renderer.response(job, select_best(replies, best_of, n), best_of)

        yield [await call.allowance.run(_WORK_PER_TOKEN * job.cost, render)]

    async def _stream(self, request: pb.GenerateRequest, call: Call) -> Responses:
        async with self._submit(request, call, stream=True) as job:
            totals = StreamTotals(job, requests.counts(request).best_of)
            async for batch in job.batches(_COALESCED_WRITE_WEIGHT if request.coalesce else 0):
                cost = _WORK_PER_TOKEN * sum([event.cost for event in batch])
                render = functools.partial(
                    self._renderer.stream_responses, job, batch, request.coalesce, totals
                )
                yield await call.allowance.run(cost, render)

    @contextlib.asynccontextmanager
    async def _submit(
        self, message: pb.GenerateRequest, call: Call, stream: bool
    ) -> AsyncIterator[Job]:
        model_adapters = self._engine.adapters_for_model(message.model)
        with requests.blaming_inputs(message):
            async with self._engine.generate(
                call,
                requests.counts(message),
                lambda: requests.requests(message, model_adapters),
                stream,
            ) as job:
                yield job

    async def _tokenize(self, request: pb.TokenizeRequest, call: Call) -> Responses:
        engine = self._engine
        engine.adapters_for_model(request.model)  # refuses an unknown model
        add_special_tokens = (
            request.add_special_tokens if request.HasField("add_special_tokens") else None
        )
        suffix = request.suffix if request.HasField("suffix") else None
        with engine.admit_tokenize_call() as limit:
            input = await run_request_work(call, lambda: requests.input(request, suffix))
            ids, text = await engine.input_processor.tokenize(
                input, add_special_tokens, call, limit
            )
            render = functools.partial(self._renderer.tokenize_response, ids, text)
            response = await call.allowance.run(_WORK_PER_TOKEN * len(ids), render)
        yield [response]

    async def _info(self, _: pb.InfoRequest, call: Call) -> Responses:
        info, adapters = self._describe(), list(self._engine.pool.adapters.named.values())

        def render() -> bytes:
            info.adapters.extend(map(adapter_message, adapters))
            return info.SerializeToString()

        yield [await call.allowance.run(_WORK_PER_TOKEN * len(adapters), render)]

    def _describe(self) -> pb.InfoResponse:
        engine, pool, tokenizer = self._engine, self._engine.pool, self._engine.tokenizer
        model = engine.model_info
        max_requests, load = model.limits.max_concurrent_requests, engine.load()
        collectives = {replica.collective for replica in pool.replicas if len(replica.shards) > 1}
        rank_0 = pool.replicas[0].shards[0].info if pool.replicas else model.info
        return pb.InfoResponse(
            version=self._version,
            model_id=engine.model_id,
            architecture=model.info.architecture,
            dtype=model.info.dtype,
            quantization=model.info.quantization,
            kernels=model.info.kernels,
            kv_cache_dtype=model.info.kv_cache_dtype,
            vocab_size=model.vocab_size,
            eos_token_ids=sorted(tokenizer.eos_ids),
            has_chat_template=tokenizer.template is not None,
            tool_format=tokenizer.tool_format.name,
            num_shard=len(model.info.proportions),
            collective=min(collectives, default=""),
            fallbacks=sorted({name for replica in pool.replicas for name in replica.fallbacks}),
            kernel_choices=rank_0.kernel_choices,
            deterministic=pool.is_deterministic,
            limits=pb.Limits(
                max_input_tokens=model.limits.max_input_tokens,
                max_total_tokens=model.limits.max_total_tokens,
                max_concurrent_requests=max_requests,
                max_batch_prefill_tokens=model.limits.max_step_tokens,
                kv_cache_tokens=model.limits.kv_cache_tokens,
                max_top_logprobs=engine.caps.max_top_n_tokens,
                max_stop_sequences=engine.caps.max_stop_sequences,
                max_best_of=min(engine.caps.max_best_of, max_requests),
                max_client_batch_size=min(engine.caps.max_client_batch_size, max_requests),
                max_request_bytes=self._options.max_request_bytes,
            ),
            load=pb.Load(**{field.name: load[field.name] for field in pb.Load.DESCRIPTOR.fields}),
        )
