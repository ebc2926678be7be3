"""Gemma 4's per-layer embeddings: every block gets a short vector of its own for each token."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from shardline_shard.layers.base import LayerSpec
from shardline_shard.layers.context import ForwardContext, Linear
from shardline_shard.layers.loader import LayerLoader
from shardline_shard.layers.projection import Projection, Scope, WeightSlice
from shardline_shard.ops.interface import Activation, Heads, QkNorm


@dataclass(frozen=True)
class PerLayerEmbedding:
    """The mean of a lookup and of a projection of the main embedding, times sqrt(2)."""

    table: Any  # split among the shards by token id
    first_id: int
    projection: Linear
    norm: QkNorm
    parts: Heads  # one for each block

    def forward(self, tokens: Tensor, embedding: Tensor, context: ForwardContext) -> Tensor:
        ops = context.ops
        x = self.projection.forward(ops.as_activations(embedding), context)
        ops.qk_norm(x, self.parts, self.norm, None)
        looked_up = ops.embed(self.table, tokens, self.first_id, (self.parts.size / 2) ** 0.5)
        return ops.add(x, context.all_reduce(looked_up))


@dataclass(frozen=True)
class PerLayerEmbeddingSpec:
    vocab_size: int
    blocks: int
    size: int  # of one block's vector

    def projection(self, hidden_size: int) -> WeightSlice:
        return WeightSlice.of("per_layer_model_projection", self.blocks * self.size, hidden_size)

    def load(
        self, loader: LayerLoader, hidden_size: int, only_ids: Tensor | None = None
    ) -> PerLayerEmbedding:
        """With `only_ids`, the table has just those tokens, and numbers them from 0."""
        ids, projection = loader.partition.part_of(self.vocab_size), self.projection(hidden_size)
        table = WeightSlice.of("embed_tokens_per_layer", self.vocab_size, len(projection.rows), ids)
        norm = loader.norm("per_layer_projection_norm", self.size)
        return PerLayerEmbedding(
            loader.table(table if only_ids is None else replace(table, rows=only_ids), True),
            ids.start,
            Linear(loader.pack([projection], None), loader.lora_targets[projection.module]),
            # The projection is meant to be divided by sqrt(hidden size), which only eps notices.
            QkNorm(norm.weight.repeat(self.blocks) / 2**0.5, norm.eps * hidden_size, None),
            Heads(self.blocks, 0, self.size, 1),
        )


@dataclass(frozen=True)
class PerLayerInput:
    """An MLP whose `up` values are this block's per-layer embedding. It is whole on every shard."""

    gate: Linear
    down: Linear
    columns: slice
    activation: Activation

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        assert context.per_layer_inputs is not None
        gate, up = self.gate.forward(x, context), context.per_layer_inputs[:, self.columns]
        return self.down.forward(context.ops.gate(up, gate, self.activation), context)


@dataclass(frozen=True, kw_only=True)
class PerLayerInputSpec(LayerSpec[PerLayerInput]):
    block: int
    size: int
    activation: Activation

    def projections(self, scope: Scope) -> list[Projection]:
        down = WeightSlice.of(f"{scope.prefix}per_layer_projection", scope.hidden_size, self.size)
        return [
            scope.replicated("per_layer_input_gate", self.size),
            Projection([down], False, "replicated"),
        ]

    def load(self, loader: LayerLoader, scope: Scope) -> PerLayerInput:
        gate, down = map(loader.linear, self.projections(scope))
        columns = slice(self.block * self.size, (self.block + 1) * self.size)
        return PerLayerInput(gate, down, columns, self.activation)
