"""All that decides a block's bits, besides what the router's hash of it covers."""

import contextlib
import hashlib
import json
from importlib import metadata
from pathlib import Path

import torch

from shardline_proto import shard_pb2 as pb
from shardline_proto.link import PROTOCOL_VERSION
from shardline_shard.common.extension import digest_of_code
from shardline_shard.models.cache import Caches
from shardline_shard.models.loaded import Model
from shardline_shard.models.vision.settings import read_processor
from shardline_shard.ops.interface import BLOCK_SIZE
from shardline_shard.weights.vocabulary import tokenizer_digest

_FORMAT_VERSION = 1
_GPU_LIBRARIES = ("triton", "flashinfer-python", "nvidia-nccl-cu12", "nvidia-nccl-cu13")


def of_process(model: Model, path: Path) -> bytes:
    """To be called at the start, as the code and the checkpoint may later change on disk."""
    ops = model.decoder.ops
    facts: list[object] = [
        _FORMAT_VERSION,
        PROTOCOL_VERSION,
        digest_of_code().hex(),
        torch.__version__,
        model.fingerprint,  # the weights, the config with its RoPE scaling, and the load options
        tokenizer_digest(path),  # --quantize int4 calibrates on tokenized text
        read_processor(path).values if model.tower else None,
        model.kv_format,
        model.partition.rank,
        model.partition.proportions,
        ops.name,  # with the instruction set
    ]
    if ops.device.type == "cuda":
        facts += torch.cuda.get_device_name(ops.device), torch.version.cuda
        for library in _GPU_LIBRARIES:
            with contextlib.suppress(metadata.PackageNotFoundError):
                facts += library, metadata.version(library)
    return _digest(facts)


def of_session(process: bytes, model: Model, config: pb.Allocate, caches: Caches) -> bytes:
    """To be called once the back end runs the kernels that the replica has agreed on."""
    ops = model.decoder.ops
    # LongRoPE's frequencies depend on the server's context length.
    angles = sorted(
        table[:BLOCK_SIZE].cpu().numpy().tobytes().hex() for table in caches.rope_tables
    )
    facts: list[object] = [process.hex(), sorted(ops.fallbacks), ops.kernel_choices, angles]
    if model.partition.num_shards > 1:
        facts += config.reduce_dtype, config.shared_memory, config.nccl, *config.replica_kernels
    return _digest(facts)


def _digest(facts: object) -> bytes:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=repr).encode()).digest()
