"""`Info`, which describes the models."""

from importlib.metadata import version

from shardline_proto import generation_pb2 as pb
from shardline_proto import shard_pb2
from shardline_router.api.grpc.dispatch import Responses, Rpc
from shardline_router.api.grpc.render import adapter_message
from shardline_router.api.options import ApiOptions
from shardline_router.engine.engine import Engine
from shardline_router.engine.models import Models
from shardline_router.telemetry.calls import Call

_WORK_PER_ADAPTER = 3
_TASKS = {
    shard_pb2.GENERATE: pb.MODEL_TASK_GENERATE,
    shard_pb2.EMBED: pb.MODEL_TASK_EMBED,
    shard_pb2.CLASSIFY: pb.MODEL_TASK_CLASSIFY,
}


def model_message(engine: Engine) -> pb.Model:
    dimensions = 0
    if (model := engine.pool.model_info) and model.pooling and engine.task == shard_pb2.EMBED:
        size = model.info.pooled_size
        dimensions = min(model.pooling.settings.dimensions or size, size)
    return pb.Model(
        id=engine.model_id,
        task=_TASKS[engine.task],
        takes_images=engine.takes_images,
        ready=not engine.unready,
        dimensions=dimensions,
        adapters=list(engine.pool.adapters.named),
    )


class InfoRpcs:
    def __init__(self, models: Models, options: ApiOptions) -> None:
        self._models, self._options = models, options
        self._version = version("shardline")

    def rpcs(self) -> list[Rpc]:
        return [Rpc("Generation/Info", pb.InfoRequest, self._info, logged=False)]

    async def _info(self, request: pb.InfoRequest, call: Call) -> Responses:
        engine = self._models.find(request.model)
        info, adapters = self._describe(engine), list(engine.pool.adapters.named.values())
        info.models.extend(map(model_message, self._models))

        def render() -> bytes:
            info.adapters.extend(map(adapter_message, adapters))
            return info.SerializeToString()

        yield [await call.allowance.run(_WORK_PER_ADAPTER * len(adapters), render)]

    def _describe(self, engine: Engine) -> pb.InfoResponse:
        pool, tokenizer, images = engine.pool, engine.tokenizer, engine.options.images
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
            task=_TASKS[engine.task],
            takes_images=engine.takes_images,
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
                max_images=images.max_images if engine.takes_images else 0,
                max_image_pixels=images.max_pixels if engine.takes_images else 0,
            ),
            load=pb.Load(**{field.name: load[field.name] for field in pb.Load.DESCRIPTOR.fields}),
        )
