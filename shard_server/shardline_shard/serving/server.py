"""Starts a shard: checks its address, loads its part of the model, and listens."""

import contextlib
import gc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from queue import Empty
from typing import Any, NoReturn, TypeAlias

from shardline_proto import scratch
from shardline_proto import shard_pb2 as pb
from shardline_proto.link import Address, Credentials
from shardline_proto.pooling_files import Pooling
from shardline_shard.common.errors import LoadError
from shardline_shard.distributed.rendezvous import Rendezvous
from shardline_shard.models.loaded import Model
from shardline_shard.models.pooling.loaded import PoolingModel
from shardline_shard.models.pooling.loader import read_pooling
from shardline_shard.offload.tiers import OffloadSettings, Tiers
from shardline_shard.ops.interface import CudaSettings
from shardline_shard.runner.draft_model import check_draft, load_draft
from shardline_shard.runner.load import load, load_pooling
from shardline_shard.runner.memory import CacheMemory, measure_cache_bytes, shards_on_device
from shardline_shard.runner.pooling.runner import default_step_tokens
from shardline_shard.runner.pooling.warm_up import warm_up
from shardline_shard.serving.checkpoint_watch import CheckpointWatch
from shardline_shard.serving.listener import Listener
from shardline_shard.serving.service import ShardService
from shardline_shard.weights.cache import CacheSettings
from shardline_shard.weights.vocabulary import tokenizer_digest

STEP_TOKENS = {"cpu": 256, "cuda": 4096}
_Progress: TypeAlias = Callable[[range], Iterable[int]]


@dataclass(frozen=True)
class ShardOptions:
    model: Path  # a folder, or a GGUF file
    draft_model: Path | None  # likewise; only rank 0 has one
    listen: Address
    credentials: Credentials
    dtype: str
    quantize: str | None
    kv_cache_dtype: str
    kernels: str
    threads: int
    rank: int
    proportions: tuple[float, ...]
    replica: str
    collective_host: str | None
    shared_folder: Path
    local_rank: int  # its index among the shards on this host
    local_world_size: int  # how many shards this host has, this one included
    shards_per_gpu: int | None
    slots: int
    step_tokens: int | None
    cuda_memory_fraction: float
    cuda_settings: CudaSettings
    weight_cache: CacheSettings | None
    rope_factor: float | None
    task: str = "auto"  # one of pooling_files.TASKS
    text_only: bool = False  # a vision tower is not loaded
    offload: OffloadSettings | None = None  # a model that pools has no cache, and ignores it


def start(options: ShardOptions, progress: _Progress) -> "ShardServer":
    listen, credentials = options.listen, options.credentials
    if listen.port is not None and not credentials.secret:
        raise LoadError(
            f"a shard on {listen} needs a secret that only its router knows; "
            "set SHARDLINE_SHARD_SECRET or pass --shard-secret-file, on both"
        )
    listener = Listener(listen, credentials.tls)
    scratch.sweep()
    scratch.sweep(options.shared_folder)
    host = "127.0.0.1" if listen.port is None else listen.host
    host = options.collective_host or ("" if host in ("0.0.0.0", "::") else host)
    rendezvous = Rendezvous(options.rank, len(options.proportions), host, options.shared_folder)

    checkpoint = CheckpointWatch(options.model)
    model: Model | PoolingModel
    tiers = None
    if pooling := read_pooling(options.model, options.task):
        model, step_tokens = _start_pooling(options, pooling, progress)
        draft, cache_memory = None, CacheMemory(model.ops.device, 0, 1)  # the router lays out none
    else:
        if options.offload:
            options.offload.check(options.local_world_size)
        model, draft = _load_with_draft(options, progress)
        step_tokens = options.step_tokens or STEP_TOKENS[model.decoder.ops.device.type]
        if options.offload:  # first, as the tiers take memory
            tiers = Tiers(options.offload, model, options.model, step_tokens)
        cache_memory = _measure_memory(model, draft, options, step_tokens)
    service = ShardService(
        model,
        draft,
        rendezvous,
        replica=options.replica,
        tokenizer_digest=tokenizer_digest(options.model),
        cache_memory=cache_memory,
        slots=options.slots,
        step_tokens=step_tokens,
        secret=credentials.secret,
        tiers=tiers,
    )
    gc.freeze()  # otherwise a full collection walks all of torch's objects during some step

    listener.listen(service)
    return ShardServer(service, listener, checkpoint, tiers)


def _load_options(options: ShardOptions, progress: _Progress) -> dict[str, Any]:
    names = (
        "dtype", "quantize", "kernels", "threads", "rank", "proportions", "kv_cache_dtype",
        "rope_factor", "cuda_settings", "weight_cache", "text_only",
    )  # fmt: skip
    same = {name: getattr(options, name) for name in names}
    return same | {"progress": progress, "device_index": options.local_rank}


def _start_pooling(
    options: ShardOptions, pooling: Pooling, progress: _Progress
) -> tuple[PoolingModel, int]:
    """Also gives the tokens in a step."""
    if options.draft_model:
        raise LoadError(f"{options.model} does not generate text; leave --draft-model out")
    model = load_pooling(options.model, pooling, **_load_options(options, progress))
    step_tokens = options.step_tokens or default_step_tokens(model)
    if model.ops.device.type == "cuda":
        warm_up(model, step_tokens)
    return model, step_tokens


def _load_with_draft(options: ShardOptions, progress: _Progress) -> tuple[Model, Model | None]:
    if options.draft_model:
        check_draft(options.draft_model, options.model)
    model = load(options.model, **_load_options(options, progress))
    if not options.draft_model:
        return model, None
    return model, load_draft(
        options.draft_model, options.dtype, options.quantize, options.kernels,
        options.threads, options.local_rank, options.cuda_settings, options.weight_cache,
    )  # fmt: skip


def _measure_memory(
    model: Model, draft: Model | None, options: ShardOptions, step_tokens: int
) -> CacheMemory:
    device, fraction = model.decoder.ops.device, options.cuda_memory_fraction
    shards = shards_on_device(
        device, options.local_rank, options.local_world_size, options.shards_per_gpu
    )
    share = measure_cache_bytes(model, options.slots, step_tokens, shards, fraction, draft)
    return CacheMemory(device, share, shards)


class ShardServer:
    def __init__(
        self,
        service: ShardService,
        listener: Listener,
        checkpoint: CheckpointWatch,
        tiers: Tiers | None,
    ) -> None:
        self._service, self._listener, self._checkpoint = service, listener, checkpoint
        self._tiers = tiers

    def run(self, check_seconds: float) -> NoReturn:
        """Keeps the shard reachable. Raises LoadError when the shard must be restarted."""
        while True:
            with contextlib.suppress(Empty):
                self._handle_refusal(self._service.refusals.get(timeout=check_seconds))
            self._listener.restore(self._service)

    def flush(self) -> None:
        """Gives the disk tier a moment to finish its writes, before the process exits."""
        if self._tiers:
            self._tiers.flush()

    def _handle_refusal(self, refusal: pb.Refusal) -> None:
        if refusal.must_exit:
            raise LoadError(f"the router gave up: {refusal.reason}")
        if self._checkpoint.has_new_version():
            raise LoadError(
                f"{self._checkpoint.path} has changed on disk, and the router does not take "
                f"what was loaded from it before ({refusal.reason})"
            )
