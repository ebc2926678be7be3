"""The embedding and the LM head, both split among the shards by token id."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shardline_shard.layers.context import ForwardContext, Linear
from shardline_shard.layers.loader import LayerLoader
from shardline_shard.layers.partition import Partition, cut
from shardline_shard.layers.projection import Projection, WeightSlice
from shardline_shard.ops.adapters import LoraTarget


@dataclass(frozen=True)
class Embedding:
    table: Any  # packed like a matrix, so that a tied head needs no copy
    target: LoraTarget
    scale: float
    positions: Any | None  # learned position embeddings, whole on every shard

    def forward(self, tokens: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor | None]:
        """The residual stream, and what the first block must still add to it."""
        ops = context.ops
        x = ops.embed(self.table, tokens, self.target.first_id, self.scale)
        x = context.all_reduce(context.apply_adapters(x, tokens, self.target))
        if self.positions is None:
            return x, None
        return x, ops.embed(self.positions, context.batch.positions)


@dataclass(frozen=True)
class LmHead:
    linear: Linear
    logit_scale: float
    logit_cap: float
    widths: list[int]  # how many logits each shard computes

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        logits = context.ops.logits(x, self.linear.weight)
        logits = context.apply_adapters(logits, x, self.linear.target)
        logits = logits if self.logit_scale == 1 else context.ops.scale(logits, self.logit_scale)
        return context.ops.soft_cap(logits, self.logit_cap) if self.logit_cap else logits


@dataclass(frozen=True)
class VocabSpec:
    size: int
    tied: bool  # the head is the embedding's matrix
    embedding: str = "embed_tokens"
    embedding_scale: float = 1
    positions: str | None = None  # learned position embeddings
    head: str = "lm_head"
    head_bias: bool = False
    logit_scale: float = 1
    logit_cap: float = 0  # Gemma 2's soft cap; 0 is none

    def embedding_lora_slice(self, hidden_size: int, partition: Partition) -> WeightSlice:
        """To a LoRA, the embedding is a matmul whose inputs are one-hot tokens."""
        table = WeightSlice.of(self.embedding, hidden_size, self.size)
        return replace(table, columns=partition.part_of(self.size))

    def table_slice(self, module: str, hidden_size: int, partition: Partition) -> WeightSlice:
        return WeightSlice.of(module, self.size, hidden_size, partition.part_of(self.size))

    def load(
        self, loader: LayerLoader, hidden_size: int, context_length: int
    ) -> tuple[Embedding, LmHead]:
        def part(module: str) -> WeightSlice:
            return self.table_slice(module, hidden_size, loader.partition)

        checkpoint, targets, positions = loader.checkpoint, loader.lora_targets, None
        table = head = loader.table(part(self._stored_embedding(loader)), quantize=True)
        if not self.tied or self.head_bias or checkpoint.is_quantized(self.head):
            slices = [part(self.head)]
            head = loader.pack(slices, loader.bias(Projection(slices, self.head_bias, "column")))
        if self.positions:
            whole = WeightSlice.of(self.positions, context_length, hidden_size)
            positions = loader.table(whole, quantize=False)
        widths = [len(part) for part in cut(self.size, loader.partition.proportions)]
        return (
            Embedding(table, targets[self.embedding], self.embedding_scale, positions),
            LmHead(Linear(head, targets[self.head]), self.logit_scale, self.logit_cap, widths),
        )

    def look_up(
        self, loader: LayerLoader, tokens: Tensor, hidden_size: int, context_length: int
    ) -> Tensor:
        """The embedding of one sequence, straight from the checkpoint."""

        def rows(module: str, count: int, ids: Tensor) -> Tensor:
            table = WeightSlice.of(module, count, hidden_size)
            return torch.cat(
                [loader.floats(replace(table, rows=id)) for id in ids[:, None]]
            ).float()

        x = rows(self._stored_embedding(loader), self.size, tokens) * self.embedding_scale
        if self.positions:
            x += rows(self.positions, context_length, torch.arange(len(tokens)))
        return loader.to_device(x)

    def _stored_embedding(self, loader: LayerLoader) -> str:
        """A tied checkpoint may store the one matrix under either name."""
        only_head = self.tied and not loader.checkpoint.has(self.embedding)
        return self.head if only_head else self.embedding
