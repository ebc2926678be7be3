"""A mixture of experts. Every shard has a slice of every expert, so routing leaves none idle."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from shardline_shard.layers.base import LayerSpec
from shardline_shard.layers.context import ForwardContext, Linear
from shardline_shard.layers.loader import LayerLoader
from shardline_shard.layers.mlp import Mlp, MlpSpec
from shardline_shard.layers.projection import Projection, Scope, WeightSlice
from shardline_shard.ops.interface import Activation, Experts, Router, Routing
from shardline_shard.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Moe:
    run: Experts  # the back end's fused routing and experts
    width: int  # of the experts' inputs
    latent: tuple[Linear, Linear] | None  # to that width and back, if it is not the hidden size
    shared: Mlp | None  # the shared expert, which every token goes through
    shared_gate: Linear | None

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        ops = context.ops
        if self.latent:  # a matmul is linear, so the shards' terms can be summed after it
            y = self.run(self.latent[0].forward(x, context), x)
            y = self.latent[1].forward(ops.as_activations(y), context)
        else:
            y = self.run(x, x)
        if not self.shared:
            return y
        shared = self.shared.forward(x, context)
        if self.shared_gate:
            shared = ops.gate(shared, self.shared_gate.forward(x, context), "sigmoid")
        return ops.add(y, shared)


@dataclass(frozen=True, kw_only=True)
class MoeSpec(LayerSpec[Moe]):
    routing: Routing
    size: int  # the intermediate size of one expert
    activation: Activation
    scale: float = 1  # of the routing weights
    latent_size: int | None = None  # Nemotron's experts may work in a narrower space

    router: str
    score_correction_bias: str | None = None  # affects which experts are chosen, not their weights
    expert_scales: str | None = None  # multiplies each expert's routing weight
    # {} stands for an expert's number. A name without it is one tensor that stacks all experts.
    up: tuple[str, ...]  # gate and up, or only up
    down: str
    # gpt-oss's stacked tensors are [experts, inputs, outputs], and alternate gate and up.
    interleaved: bool = False
    # Qwen3-VL's are [experts, inputs, outputs] in some files. If None, their shapes decide.
    transposed: bool | None = False
    bias: bool = False  # of the router and of the experts
    shared: MlpSpec | None = None
    shared_gate: str | None = None  # its sigmoid multiplies the shared expert's output

    def projections(self, scope: Scope) -> list[Projection]:
        experts = [matmul for pair in self._experts(scope) for matmul in pair]
        return [self._router(scope), *experts, *self.lora_projections(scope)]

    def lora_projections(self, scope: Scope) -> list[Projection]:
        """Those that every token goes through, but for the router."""
        shared = self.shared.projections(scope) if self.shared else []
        return [*shared, *self._shared_gate(scope), *self._latent(scope)]

    def as_stored(self, checkpoint: Checkpoint, scope: Scope) -> Self:
        layout = super().as_stored(checkpoint, scope)
        if layout.transposed is not None:
            return layout
        # One of the two matrices may be square, but not both.
        parts, entries = [m.slices[0] for m in layout._experts(scope)[0]], checkpoint.files.entries
        stacked = [part for part in parts if part.module in entries]
        differ = any(entries[part.module].shape[1:] != part.shape for part in stacked)
        return replace(layout, transposed=differ)

    def load(self, loader: LayerLoader, scope: Scope) -> Moe:
        experts, gated = self._experts(scope), len(self.up) == 2
        latent = [loader.linear(matmul) for matmul in self._latent(scope)]
        return Moe(
            loader.moe(self._load_router(loader, scope), experts, self.activation, gated),
            self.latent_size or scope.hidden_size,
            (latent[0], latent[1]) if latent else None,
            self.shared.load(loader, scope) if self.shared else None,
            next(map(loader.linear, self._shared_gate(scope)), None),
        )

    def _router(self, scope: Scope) -> Projection:
        return scope.replicated(self.router, self.routing.experts, self.bias)

    def _experts(self, scope: Scope) -> list[tuple[Projection, Projection]]:
        """Each expert's up and down."""
        count, part = self.routing.experts, (self.size, scope.partition.part_of(self.size))
        scope = replace(scope, hidden_size=self.latent_size or scope.hidden_size)
        parts, interleave = [part] * len(self.up), int(self.interleaved)
        transposed = self.transposed or self.interleaved
        up = scope.column_parallel(self.up, parts, self.bias, transposed, interleave)
        down = scope.row_parallel(self.down, *part, self.bias, transposed)

        def of_expert(matmul: Projection, index: int) -> Projection:
            stacked = None if "{}" in self.down else (index, count)
            slices = [
                replace(weight, module=weight.module.format(index), expert=stacked)
                for weight in matmul.slices
            ]
            return replace(matmul, slices=slices)

        return [(of_expert(up, index), of_expert(down, index)) for index in range(count)]

    def _shared_gate(self, scope: Scope) -> list[Projection]:
        if not self.shared_gate:
            return []
        return [replace(scope.replicated(self.shared_gate, 1), keeps_floats=True)]

    def _latent(self, scope: Scope) -> list[Projection]:
        if not (size := self.latent_size):
            return []
        back = WeightSlice.of(f"{scope.prefix}mixer.fc2_latent_proj", scope.hidden_size, size)
        return [
            scope.replicated("mixer.fc1_latent_proj", size),
            Projection([back], False, "replicated"),
        ]

    def _load_router(self, loader: LayerLoader, scope: Scope) -> Router:
        def by_expert(name: str | None) -> Tensor | None:
            return loader.vector(scope.prefix + name, self.routing.experts) if name else None

        matmul, scales = self._router(scope), by_expert(self.expert_scales)
        if self.scale != 1:
            scales = loader.to_device(torch.full((self.routing.experts,), self.scale))
        bias = loader.bias(matmul)
        return Router(
            self.routing,
            loader.to_device(loader.floats(matmul.slices[0])),
            None if bias is None else loader.to_device(bias),
            by_expert(self.score_correction_bias),
            scales,
        )
