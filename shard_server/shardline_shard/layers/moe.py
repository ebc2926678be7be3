"""A mixture of experts. Every shard has a slice of every expert, so routing leaves none idle."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardline_shard.layers.base import LayerSpec
from shardline_shard.layers.context import ForwardContext
from shardline_shard.layers.loader import LayerLoader
from shardline_shard.layers.projection import Projection, Scope, WeightSlice
from shardline_shard.ops.interface import Activation, Routing


@dataclass(frozen=True)
class Moe:
    run: Callable[[Tensor], Tensor]  # the back end's fused routing and experts

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.run(x)


@dataclass(frozen=True, kw_only=True)
class MoeSpec(LayerSpec[Moe]):
    routing: Routing
    size: int  # the intermediate size of one expert
    activation: Activation

    router: str
    score_correction_bias: str | None = None  # affects which experts are chosen, not their weights
    # {} stands for an expert's number. A name without it is one tensor that stacks all experts.
    up: tuple[str, str]  # gate and up
    down: str
    # gpt-oss's stacked tensors are [experts, inputs, outputs], and alternate gate and up.
    interleaved: bool = False
    bias: bool = False  # of the router and of the experts

    def projections(self, scope: Scope) -> list[Projection]:
        """The router's, then up and down for each expert."""
        count, part = self.routing.experts, (self.size, scope.partition.part_of(self.size))
        router = WeightSlice.of(scope.prefix + self.router, count, scope.hidden_size)
        found = [Projection([router], self.bias, "replicated")]
        for index in range(count):
            modules = tuple(name.format(index) for name in self.up)
            stacked = None if "{}" in self.down else (index, count)
            for matmul in (
                scope.column_parallel(
                    modules, [part] * 2, self.bias, self.interleaved, int(self.interleaved)
                ),
                scope.row_parallel(self.down.format(index), *part, self.bias, self.interleaved),
            ):
                slices = [replace(weight, expert=stacked) for weight in matmul.slices]
                found.append(replace(matmul, slices=slices))
        return found

    def expert_projections(self, scope: Scope) -> list[tuple[Projection, Projection]]:
        """Each expert's up and down."""
        _, *matmuls = self.projections(scope)
        return list(zip(matmuls[::2], matmuls[1::2], strict=True))

    def lora_projections(self, scope: Scope) -> list[Projection]:
        return []

    def load(self, loader: LayerLoader, scope: Scope) -> Moe:
        router = self.projections(scope)[0]
        weight = loader.floats(router.slices[0]).to(torch.float32, copy=True)
        correction = None
        if name := self.score_correction_bias:
            correction = loader.vector(scope.prefix + name, self.routing.experts)
        experts = [
            (loader.matrix(up), loader.matrix(down)) for up, down in self.expert_projections(scope)
        ]
        return Moe(
            loader.ops.moe(
                self.routing, weight, loader.bias(router), correction, experts, self.activation
            )
        )
