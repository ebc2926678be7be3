import functools
from importlib.metadata import version

from shardline_proto import generation_pb2 as pb
from shardline_proto.generation_pb2_grpc import GenerationServicer
from shardline_router import validation
from shardline_router.api.grpc import requests
from shardline_router.api.grpc.calls import Calls, Context
from shardline_router.api.grpc.replies import Writer, describe
from shardline_router.api.grpc.stream import writing
from shardline_router.api.options import ApiOptions
from shardline_router.engine import BYTES_A_UNIT, Engine
from shardline_router.request import Request, best_first


class GenerationService(GenerationServicer):
    def __init__(self, engine: Engine, options: ApiOptions) -> None:
        self._engine, self._options, self._writer = engine, options, Writer(engine.tokenizer)
        self._calls = Calls(engine.telemetry, options.key)

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with (
            self._calls.of(context, "Generation/Generate", generates=True) as call,
            self._engine.generate(await self._requests(request, streams=False), call) as job,
        ):
            _, n, best_of = requests.counts(request)
            replies = best_first(await job.replies(), best_of, n)
        size = sum(event.size for events in replies for event in events)
        return await self._engine.offload(size, lambda: self._writer.whole(job, replies))

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        # Writes instead of yielding: a cancelled call then leaves this block at once.
        async with (
            self._calls.of(context, "Generation/GenerateStream", generates=True) as call,
            self._engine.generate(await self._requests(request, streams=True), call) as job,
            writing(context, self._options.idle_seconds) as write,
        ):
            async for batch in job.batches():
                for event in batch:
                    render = functools.partial(self._writer.message, job, event)
                    await write(await self._engine.offload(event.size, render))

    async def _requests(self, message: pb.GenerateRequest, streams: bool) -> list[Request]:
        named = self._engine.check_model(message.model)
        inputs, n, best_of = requests.counts(message)
        validation.check_choices(inputs, n, best_of, streams, self._engine.caps)
        self._engine.check_room(inputs * best_of)
        size = message.ByteSize() // BYTES_A_UNIT
        return await self._engine.offload(size, lambda: requests.requests(message, named))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        engine = self._engine
        async with self._calls.of(context, "Generation/Tokenize"):
            engine.check_model(request.model)
            special = request.add_special_tokens if request.HasField("add_special_tokens") else None
            suffix = request.suffix if request.HasField("suffix") else None
            with engine.tokenizing():
                size = request.ByteSize() // BYTES_A_UNIT
                input = await engine.offload(size, lambda: requests.input(request, suffix))
                ids, text = await engine.tokenize(input, special)
                validation.check_ids("token_ids", ids, engine.tokenizer.vocab_size)
                return await engine.offload(len(ids), lambda: self._writer.tokenized(ids, text))

    async def Info(self, request: pb.InfoRequest, context: Context) -> pb.InfoResponse:
        engine, pool, tokenizer = self._engine, self._engine.pool, self._engine.tokenizer
        async with self._calls.unlogged(context):
            served = engine.served
        most, load = served.limits.max_concurrent_requests, engine.load()
        collectives = {replica.collective for replica in pool.replicas if len(replica.shards) > 1}
        return pb.InfoResponse(
            version=version("shardline"),
            model_id=engine.model_id,
            architecture=served.info.architecture,
            dtype=served.info.dtype,
            quantization=served.info.quantization,
            kernels=served.info.kernels,
            kv_cache_dtype=served.info.kv_cache_dtype,
            vocab_size=served.vocab_size,
            eos_token_ids=sorted(tokenizer.eos_ids),
            has_chat_template=tokenizer.template is not None,
            tool_format=tokenizer.tool_format.name,
            num_shard=len(served.info.proportions),
            collective=min(collectives, default=""),
            fallbacks=sorted({name for replica in pool.replicas for name in replica.fallbacks}),
            adapters=map(describe, pool.adapters.named.values()),
            limits=pb.Limits(
                max_input_tokens=served.limits.max_input_tokens,
                max_total_tokens=served.limits.max_total_tokens,
                max_concurrent_requests=most,
                max_batch_prefill_tokens=served.limits.max_batch_prefill_tokens,
                kv_cache_tokens=served.limits.kv_cache_tokens,
                max_top_logprobs=engine.caps.max_top_n_tokens,
                max_stop_sequences=engine.caps.max_stop_sequences,
                max_best_of=min(engine.caps.max_best_of, most),
                max_client_batch_size=min(engine.caps.max_client_batch_size, most),
                max_request_bytes=self._options.max_request_bytes,
            ),
            load=pb.Load(**{field.name: load[field.name] for field in pb.Load.DESCRIPTOR.fields}),
        )
