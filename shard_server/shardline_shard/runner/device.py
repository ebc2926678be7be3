"""What differs by device once a model is loaded: its runner, and its room for the KV cache."""

import gc
from collections.abc import Mapping

import torch

from shardline_proto import shard_pb2 as pb
from shardline_proto.link import DRAFT_CACHE_TOKENS, MAX_DRAFT_SLOTS
from shardline_shard.adapters.prepared import Prepared
from shardline_shard.common import machine
from shardline_shard.common.errors import LoadError
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.loaded import Model
from shardline_shard.ops.interface import BLOCK_SIZE
from shardline_shard.ops.sampling import Runner
from shardline_shard.runner import warm_up
from shardline_shard.runner.drafting import Drafter, draft_cache_config
from shardline_shard.runner.host import HostRunner

_MARGIN_BYTES = 512 << 20  # for the allocator's fragments
_NCCL_BYTES = 1 << 30  # NCCL takes its buffers only when a router forms the group


def runner(
    model: Model,
    sizes: pb.Allocate,
    group: TensorParallelGroup,
    store: Mapping[str, Prepared] | None = None,
) -> Runner:
    ops = model.decoder.ops
    ops.fallbacks.update(sizes.fallbacks)
    if not ops.name.startswith("cuda") or "sampling" in ops.fallbacks:
        return HostRunner(model, sizes, group, store)
    from shardline_shard.runner.cuda import CudaRunner

    return CudaRunner(model, sizes, group, store)


def drafter(draft: Model, sizes: pb.Allocate) -> Drafter:
    own = draft_cache_config(draft, sizes)
    return Drafter(runner(draft, own, TensorParallelGroup()), own)


def enter(model: Model) -> None:
    """CUDA's current device is each thread's own."""
    if (device := model.decoder.ops.device).type == "cuda":
        torch.cuda.set_device(device)


def works(device: torch.device) -> bool:
    """After an illegal access, nothing in this process can use the GPU again."""
    try:
        return bool(torch.ones(1, device=device).sum())
    except RuntimeError:
        return False


def release() -> None:
    gc.collect()
    machine.release_freed_memory()
    torch.cuda.empty_cache()


def kv_bytes(
    model: Model,
    slots: int,
    step_tokens: int,
    neighbours: int,
    cuda_fraction: float,
    draft: Model | None = None,
) -> int:
    """On a GPU, what is left after the largest steps have really run. It may be below 0."""
    device = model.decoder.ops.device
    draft_slots = 0
    if draft:  # each lane may end in a part of a block
        draft_slots = (DRAFT_CACHE_TOKENS // BLOCK_SIZE + MAX_DRAFT_SLOTS) * draft.block_bytes
        draft_slots *= len(draft.layout.windows)
    if device.type != "cuda":
        return _available_bytes(device) // neighbours - draft_slots
    try:
        dry_runs = [_dry_run(model, slots, step_tokens)]
        if draft:
            dry_runs.append(_dry_run(draft, MAX_DRAFT_SLOTS, step_tokens))
    except torch.OutOfMemoryError:
        raise LoadError(
            f"the GPU has too little memory for a step of {step_tokens} tokens; "
            "lower --max-batch-prefill-tokens, or use --quantize int4 or more shards"
        ) from None
    # torch still holds all that the largest step needed, beside the slots and the graphs.
    free, total = torch.cuda.mem_get_info(device)
    del dry_runs
    release()
    margin = _MARGIN_BYTES + _NCCL_BYTES * (len(model.proportions) > 1)
    usable = int(free - (1 - cuda_fraction) * total) - margin
    return usable // _sharers(device, neighbours) - draft_slots


class KvMemory:
    """Follows what other processes take and give back, after `kv_bytes` was measured."""

    def __init__(self, device: torch.device, kv_bytes: int, neighbours: int) -> None:
        self._device, self._first_kv_bytes = device, kv_bytes
        self._sharers = _sharers(device, neighbours)
        self._first_available = _available_bytes(device)
        self.bytes = max(0, kv_bytes)

    def measure(self) -> None:
        change, first = _available_bytes(self._device) - self._first_available, self._first_kv_bytes
        if change >= 0:
            self.bytes = max(0, first + change // self._sharers)
        else:
            # The shards beside this one are expected to take their shares.
            self.bytes = max(0, min(first, first * self._sharers + change))


def _available_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return machine.free_memory() * 9 // 10
    # With what torch holds, so that this shard's own KV cache makes no difference.
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def _sharers(device: torch.device, neighbours: int) -> int:
    """How many of the host's shards use this device's memory."""
    return -(-neighbours // torch.cuda.device_count()) if device.type == "cuda" else neighbours


def _dry_run(model: Model, slots: int, step_tokens: int) -> Runner:
    sizes = warm_up.sizes(model, slots, step_tokens)
    dry_run = runner(model, sizes, warm_up.DryRunGroup(model))
    for step in warm_up.steps(sizes):
        dry_run.submit(step)()
    return dry_run
