"""Chooses the runner for a model's back end, and looks after the device between sessions."""

import gc
from collections.abc import Mapping
from typing import Any

import torch

from shardline_proto import shard_pb2 as pb
from shardline_shard.adapters.packed import PackedAdapter
from shardline_shard.common import machine
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.loaded import Model
from shardline_shard.runner import cuda_graphs
from shardline_shard.runner.base import ModelRunner
from shardline_shard.runner.drafting import Drafter, draft_config
from shardline_shard.runner.host import HostRunner


def runner(
    model: Model,
    config: pb.Allocate,
    group: TensorParallelGroup,
    adapters: Mapping[str, PackedAdapter] | None = None,
) -> ModelRunner[Any]:
    ops = model.decoder.ops
    if not ops.name.startswith("cuda") or "sampling" in ops.fallbacks:
        return HostRunner(model, config, group, adapters)
    from shardline_shard.runner.cuda import CudaRunner  # imports Triton

    return CudaRunner(model, config, group, adapters)


def create_drafter(draft: Model, session_config: pb.Allocate) -> Drafter:
    config = draft_config(draft, session_config)
    return Drafter(draft, runner(draft, config, TensorParallelGroup()), config)


def set_current(device: torch.device) -> None:
    """Each thread has its own current CUDA device."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def is_usable(device: torch.device) -> bool:
    """After an illegal memory access or a rejected capture, this process cannot use the GPU."""
    if device in cuda_graphs.broken_devices:
        return False
    try:
        return bool(torch.ones(1, device=device).sum())
    except RuntimeError:
        return False


def release_memory() -> None:
    gc.collect()
    machine.release_freed_memory()
    torch.cuda.empty_cache()
