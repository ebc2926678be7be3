"""Measures how large each matmul's inputs are, which `--quantize int4` needs for smoothing.

The float model reads a short text, one block at a time, so it is never in memory whole. Every shard
runs the unsplit model by itself, so the figures do not depend on the split. On `cpu` they come from
its own kernels, and so have the same bits on every start.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from shardline_shard.common import machine
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.layers.block import Block
from shardline_shard.layers.cache_spec import (
    AttentionCache,
    CacheSpec,
    KvCacheSpec,
    LayerCache,
    StateCacheSpec,
)
from shardline_shard.layers.context import ForwardContext, Linear
from shardline_shard.layers.loader import LayerLoader
from shardline_shard.layers.partition import Partition
from shardline_shard.layers.projection import Projection
from shardline_shard.models.spec import ModelSpec
from shardline_shard.ops.interface import (
    BLOCK_SIZE,
    CONTINUE_STATE,
    NO_BLOCK,
    ZERO_STATE,
    Activation,
    Batch,
    Experts,
    KvFormat,
    Ops,
    Router,
)
from shardline_shard.ops.quantize import root_mean_square
from shardline_shard.weights.checkpoint import Checkpoint

_EXPERT_ROWS = 64  # the text sends too few tokens to each expert, so each gets these as well


@dataclass(frozen=True)
class _ObservedLinear:
    """Stands in for a matmul, and keeps a copy of its input."""

    layer: Linear
    inputs: Tensor  # zeros, as the only copying that every back end has is `add`

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        context.ops.add(self.inputs, x)
        return self.layer.forward(x, context)


@dataclass(frozen=True)
class _ObservingLoader(LayerLoader):
    rows: int = 0
    inputs: dict[str, Tensor] = field(default_factory=dict)  # by projection
    # For each expert's `down`: the name of its `up`, and a forward pass to its inputs from those.
    experts: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = field(default_factory=dict)

    def linear(self, projection: Projection) -> Any:
        self.inputs[projection.name] = inputs = self._zeros_for(projection)
        return _ObservedLinear(super().linear(projection), inputs)

    def moe(
        self,
        router: Router,
        experts: Sequence[tuple[Projection, Projection]],
        activation: Activation,
        gated: bool,
    ) -> Experts:
        ops, inputs = self.ops, self._zeros_for(experts[0][0])
        matrices = [(self.matrix(up), self.matrix(down)) for up, down in experts]
        run = ops.moe(router, matrices, activation, gated)

        def activations(matrix: Any, x: Tensor) -> Tensor:
            return ops.activate(ops.linear(x, matrix), activation, gated)

        def observed(x: Tensor, router_input: Tensor) -> Tensor:
            ops.add(inputs, x)
            return run(x, router_input)

        for (up, down), (matrix, _) in zip(experts, matrices, strict=True):
            self.inputs[up.name] = inputs
            self.experts[down.name] = up.name, partial(activations, matrix)
        return observed

    def _zeros_for(self, projection: Projection) -> Tensor:
        return torch.zeros(self.rows, projection.slices[0].shape[1], device=self.ops.device)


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
        context = ForwardContext(ops, _one_sequence(len(tokens), ops.device), TensorParallelGroup())
        if per_layer := spec.per_layer_embedding:
            layer = per_layer.load(new_loader(), spec.hidden_size, only_ids=tokens)
            forward = partial(layer.forward, context=context)
            inputs = ops.record(forward, context.batch.positions, residual)(len(tokens))
            context = replace(context, per_layer_inputs=inputs.clone())
        measured: dict[str, Tensor] = {}
        sources = {layer.kv_source for layer in spec.layers(AttentionSpec)}
        kept_caches: dict[int, LayerCache] = {}
        for index, block_spec in enumerate(spec.blocks):
            block = block_spec.load(loader := new_loader(), spec.scope(index, whole))
            cache = _allocate(ops, block.cache_spec, len(tokens), kept_caches)
            kept_caches |= {index: cache} if index in sources else {}
            measured |= _run_block(block, loader, residual, context, cache)
            del block, loader  # before the next block is read
        machine.release_freed_memory()
        return measured


def _run_block(
    block: Block,
    loader: _ObservingLoader,
    residual: Tensor,
    context: ForwardContext,
    cache: LayerCache,
) -> dict[str, Tensor]:
    """Adds the block's output to `residual`, and gives the size of each projection's inputs."""
    ops, rows, rms_of = loader.ops, len(residual), functools.cache(root_mean_square)

    def forward(x: Tensor) -> Tensor:
        delta = block.forward(x, None, context, cache)
        return x if delta is None else ops.add(x, delta)

    ops.record(forward, residual)(rows)
    measured = {name: rms_of(inputs) for name, inputs in loader.inputs.items()}
    for down, (up, activations) in loader.experts.items():
        sample = loader.inputs[up][1 % rows :: -(-rows // _EXPERT_ROWS)].contiguous()
        measured[down] = root_mean_square(ops.record(activations, sample)(len(sample)))
    return measured


def _allocate(
    ops: Ops[Any], spec: CacheSpec, rows: int, earlier: dict[int, LayerCache]
) -> LayerCache:
    if isinstance(spec, StateCacheSpec):
        return [ops.allocate_state(1, shape) for shape in spec.shapes]
    if not isinstance(spec, KvCacheSpec):
        return earlier[spec.block] if spec else None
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
