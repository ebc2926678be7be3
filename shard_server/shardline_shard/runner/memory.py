"""How much memory a shard has for its caches."""

from typing import Any

import torch

from shardline_proto.link import DRAFT_CACHE_TOKENS, MAX_DRAFT_SLOTS
from shardline_shard.common import machine
from shardline_shard.common.errors import LoadError
from shardline_shard.models.loaded import Model
from shardline_shard.ops.interface import BLOCK_SIZE
from shardline_shard.runner import device as devices
from shardline_shard.runner import warm_up
from shardline_shard.runner.base import ModelRunner
from shardline_shard.runner.drafting import STATES_PER_DRAFT_SLOT

_MARGIN_BYTES = 512 << 20  # for fragmentation in torch's allocator
_NCCL_BYTES = 1 << 30  # NCCL allocates its buffers only later, when a router forms the group
# Second copies of weights may take a quarter of what a shard has idle beyond this. The KV cache
# needs the rest more.
_AMPLE_BYTES = 8 << 30


def shards_on_device(
    device: torch.device, local_rank: int, local_world_size: int, shards_per_gpu: int | None
) -> int:
    """How many shards share this one's memory. By default, a host's shards see the same GPUs."""
    if device.type != "cuda":
        return shards_per_gpu or local_world_size
    gpus = torch.cuda.device_count()
    return shards_per_gpu or len(range(local_rank % gpus, local_world_size, gpus))


def measure_cache_bytes(
    model: Model,
    slots: int,
    step_tokens: int,
    shards: int,
    cuda_fraction: float,
    draft: Model | None = None,
) -> int:
    """This shard's part of the memory, which is shared among `shards`. It may be below 0.

    On a GPU, this first lets the libraries' kernels take what they need. It then runs the largest
    steps, and sees what they leave. The router takes the image cache out of the result.
    """
    device = model.decoder.ops.device
    reserved = _draft_cache_bytes(draft) if draft else 0
    reserved += model.tower.working_bytes if model.tower else 0
    if device.type != "cuda":
        return _available_bytes(device) // shards - reserved
    devices.release_memory()
    models = [(model, slots), (draft, MAX_DRAFT_SLOTS)] if draft else [(model, slots)]
    for loaded, _ in models:
        if loaded.decoder.ops.name.startswith("cuda"):
            from shardline_shard.runner.cuda_libraries import offer_libraries  # imports Triton

            spare = _idle_gpu_bytes(device, cuda_fraction) // shards - _AMPLE_BYTES
            offer_libraries(loaded, spare // 4)
            devices.release_memory()
    try:
        if tower := model.tower:  # so that no request has to compile its kernels
            tower.encode([torch.zeros(*tower.example_size, 3, dtype=torch.uint8)])
        runners = _dry_run(models, step_tokens)
    except torch.OutOfMemoryError:
        raise LoadError(
            f"the GPU has too little memory for a step of {step_tokens} tokens; "
            "lower --max-batch-prefill-tokens, or use --quantize int4 or more shards"
        ) from None
    for loaded, _ in models:
        loaded.decoder.ops.end_warm_up()
    # torch's allocator still holds the largest step's memory, as well as the slots and the graphs.
    beside_steps = _idle_gpu_bytes(device, cuda_fraction)
    del runners
    devices.release_memory()
    margin = _MARGIN_BYTES + _NCCL_BYTES * (model.partition.num_shards > 1)
    # The others get equal parts of all the idle memory, and not just of the cache, because each
    # needs its own activations, graphs and margins.
    for_others = max(0, _idle_gpu_bytes(device, cuda_fraction)) * (shards - 1) // shards
    return beside_steps - for_others - margin - reserved


class CacheMemory:
    """Keeps the measured figure up to date, as other processes take and free memory."""

    def __init__(self, device: torch.device, cache_bytes: int, shards: int) -> None:
        self._device, self._measured, self._num_shards = device, cache_bytes, shards
        self._available_then = _available_bytes(device)
        self.bytes = max(0, cache_bytes)

    def update(self) -> None:
        change = _available_bytes(self._device) - self._available_then
        if change >= 0:
            self.bytes = max(0, self._measured + change // self._num_shards)
        else:
            # The other shards' caches were already allowed for, so they cost this one nothing.
            self.bytes = max(0, min(self._measured, self._measured * self._num_shards + change))


def _draft_cache_bytes(draft: Model) -> int:
    layout = draft.layout
    blocks = DRAFT_CACHE_TOKENS // BLOCK_SIZE + MAX_DRAFT_SLOTS  # each slot rounds up to a block
    state_bytes = MAX_DRAFT_SLOTS * STATES_PER_DRAFT_SLOT * layout.state_block_bytes
    return blocks * len(layout.windows) * layout.kv_block_bytes + state_bytes


def _available_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return machine.free_memory() * 9 // 10
    # With what torch has reserved, so that this shard's own KV cache makes no difference.
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def _idle_gpu_bytes(device: torch.device, cuda_fraction: float) -> int:
    free, total = torch.cuda.mem_get_info(device)
    return int(free - (1 - cuda_fraction) * total)


def _dry_run(models: list[tuple[Model, int]], step_tokens: int) -> list[ModelRunner[Any]]:
    """Takes each model with its number of slots."""
    configs = [warm_up.config(model, slots, step_tokens) for model, slots in models]
    # Capturing graphs empties the allocator's cache, so all of it must come before the first step.
    runners = [
        devices.runner(model, config, warm_up.DryRunGroup(model))
        for (model, _), config in zip(models, configs, strict=True)
    ]
    for runner, config in zip(runners, configs, strict=True):
        for step in warm_up.steps(config):
            runner.step(step)
    return runners
