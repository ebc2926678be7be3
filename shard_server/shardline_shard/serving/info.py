"""The fields of ShardInfo that follow from the model."""

from shardline_proto import shard_pb2 as pb
from shardline_shard.distributed.rendezvous import gpu_id
from shardline_shard.models.loaded import Model
from shardline_shard.models.pooling.loaded import PoolingModel, ops_of
from shardline_shard.ops.interface import BLOCK_SIZE

_MAX_DRAFT_CONTEXT = 8192


def describe(model: Model | PoolingModel, draft: Model | None) -> pb.ShardInfo:
    ops = ops_of(model)
    spec = model.spec if isinstance(model, PoolingModel) else model.decoder.spec
    info = pb.ShardInfo(
        architecture=spec.architecture,
        dtype=str(model.dtype).removeprefix("torch."),
        quantization=model.quantization,
        kernels=ops.name,
        vocab_size=spec.vocab_size,
        context_length=spec.context_length,
        block_size=BLOCK_SIZE,
        gpu=ops.device.type == "cuda",
        gpu_id=gpu_id(ops.device),
        fallbacks=sorted(ops.fallbacks),
        kernel_choices=ops.kernel_choices,
        deterministic=model.deterministic,
        fingerprint=model.fingerprint,
        rank=model.partition.rank,
        proportions=model.partition.proportions,
    )
    if isinstance(model, PoolingModel):
        info.task = pb.CLASSIFY if model.pooling.task == "classify" else pb.EMBED
        info.layers, info.pooled_size = model.layers, model.pooled_size
        return info
    info.layers, info.kv_cache_dtype = len(model.decoder.blocks), model.kv_format.name
    info.cache_groups.extend(model.layout.groups())
    if draft:
        info.draft_context = min(draft.decoder.spec.context_length, _MAX_DRAFT_CONTEXT)
    if tower := model.tower:
        info.has_vision, info.tiles_see_ahead = True, tower.sees_ahead
        info.image_token_bytes = tower.token_bytes
    return info
