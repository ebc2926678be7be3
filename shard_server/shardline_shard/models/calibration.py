"""Measures how large each matmul's inputs are, which `--quantize int4` needs for smoothing.

The float model reads a short text, one block at a time, so it is never in memory whole. Every shard
runs the unsplit model by itself, so the figures do not depend on the split. On `cpu` they come from
its own kernels, and so have the same bits on every start.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from shardline_shard.common import machine
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.layers.base import FeedForward
from shardline_shard.layers.cache_spec import AttentionCache, CacheSpec, KvCacheSpec, LayerCache
from shardline_shard.layers.context import ForwardContext, Linear
from shardline_shard.layers.loader import LayerLoader
from shardline_shard.layers.moe import MoeSpec
from shardline_shard.layers.partition import Partition
from shardline_shard.layers.projection import Projection
from shardline_shard.models.spec import ModelSpec
from shardline_shard.ops.interface import (
    BLOCK_SIZE,
    CONTINUE_STATE,
    NO_BLOCK,
    ZERO_STATE,
    Batch,
    KvFormat,
    Ops,
)
from shardline_shard.ops.quantize import root_mean_square
from shardline_shard.weights.checkpoint import Checkpoint

_EXPERT_ROWS = 64  # the text sends too few tokens to each expert, so each gets these as well


@dataclass(frozen=True)
class _Observed:
    """Stands in for a matmul or a feed-forward, and keeps a copy of its input."""

    layer: Linear | FeedForward
    inputs: Tensor  # zeros, as the only copying that every back end has is `add`

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        context.ops.add(self.inputs, x)
        return self.layer.forward(x, context)


@dataclass(frozen=True)
class _ObservingLoader(LayerLoader):
    rows: int = 0
    inputs: dict[str, Tensor] = field(default_factory=dict)
    matrices: dict[str, Any] = field(default_factory=dict)

    def linear(self, projection: Projection) -> Any:
        inputs = torch.zeros(self.rows, projection.slices[0].shape[1], device=self.ops.device)
        self.inputs[projection.name] = inputs
        return _Observed(super().linear(projection), inputs)

    def matrix(self, projection: Projection) -> Any:
        self.matrices[projection.name] = super().matrix(projection)
        return self.matrices[projection.name]


@dataclass(frozen=True)
class Calibration:
    """It runs when it is first asked, so not at all if the weights come from their cache."""

    spec: ModelSpec
    checkpoint: Checkpoint
    create_ops: Callable[[], Ops[Any]]  # a back end with float32 activations
    read_tokens: Callable[[], list[int]]

    def input_rms(self, projection: str) -> Tensor:
        return self._measured[projection]

    @cached_property
    def _measured(self) -> dict[str, Tensor]:
        spec, ops, whole = self.spec.as_stored(self.checkpoint), self.create_ops(), Partition()
        tokens = torch.tensor(self.read_tokens()[: spec.context_length])
        # bfloat16 is the fastest on a CPU, and precise enough.
        new_loader = partial(
            _ObservingLoader, ops, self.checkpoint, torch.bfloat16, None, whole, spec.norm,
            spec.lora_targets(whole), rows=len(tokens),
        )  # fmt: skip
        residual = spec.vocab.look_up(new_loader(), tokens, spec.hidden_size, spec.context_length)
        measured: dict[str, Tensor] = {}
        for index in range(len(spec.blocks)):
            measured |= _run_block(spec, index, new_loader(), residual)
        machine.release_freed_memory()
        return measured


def _run_block(
    spec: ModelSpec, index: int, loader: _ObservingLoader, residual: Tensor
) -> dict[str, Tensor]:
    """Adds the block's output to `residual`, and gives the size of each projection's inputs."""
    ops, scope, rows = loader.ops, spec.scope(index, loader.partition), len(residual)
    block = spec.blocks[index].load(loader, scope)
    feed_forward = _Observed(block.feed_forward, torch.zeros_like(residual))
    block = replace(block, feed_forward=feed_forward)
    cache = _allocate(ops, block.mixer.cache_spec, rows)
    context = ForwardContext(ops, _one_sequence(rows, ops.device), TensorParallelGroup())
    ops.record(lambda x: ops.add(x, block.forward(x, None, context, cache)), residual)(rows)
    measured = {name: root_mean_square(inputs) for name, inputs in loader.inputs.items()}

    if isinstance(moe := spec.blocks[index].feed_forward, MoeSpec):
        shared_rms = root_mean_square(feed_forward.inputs)
        sample = feed_forward.inputs[1 % rows :: -(-rows // _EXPERT_ROWS)].contiguous()
        for up, down in moe.expert_projections(scope):

            def activations(x: Tensor, matrix: Any = loader.matrices[up.name]) -> Tensor:
                return ops.activate(ops.linear(x, matrix), moe.activation, True)

            measured[up.name] = shared_rms
            measured[down.name] = root_mean_square(ops.record(activations, sample)(len(sample)))
    return measured


def _allocate(ops: Ops[Any], spec: CacheSpec, rows: int) -> LayerCache:
    if not isinstance(spec, KvCacheSpec):
        return ops.allocate_state(1, spec.shape)
    kv = ops.allocate_kv_cache(-(-rows // BLOCK_SIZE), spec.heads, KvFormat("float32"))
    return AttentionCache(kv, 0, spec.rope.table(rows).to(ops.device) if spec.rope else None)


def _one_sequence(rows: int, device: torch.device) -> Batch:
    positions = torch.arange(rows, dtype=torch.int32, device=device)
    return Batch(
        positions,
        torch.zeros_like(positions),
        positions[None, None, : -(-rows // BLOCK_SIZE)],
        state_in=torch.where(positions == 0, ZERO_STATE, CONTINUE_STATE).int(),
        state_out=torch.full_like(positions, NO_BLOCK),
    )
