"""The forward pass of every family. It knows nothing of devices or file formats."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.layers.block import Block
from shardline_shard.layers.cache_spec import LayerCache, SharedKvSpec
from shardline_shard.layers.context import ForwardContext
from shardline_shard.layers.loader import LayerLoader
from shardline_shard.layers.lora_targets import LoraTargets
from shardline_shard.layers.partition import Partition
from shardline_shard.layers.per_layer_embedding import PerLayerEmbedding
from shardline_shard.layers.quantizing import Quantizer
from shardline_shard.layers.vocab import Embedding, LmHead
from shardline_shard.models.spec import ModelSpec
from shardline_shard.ops.interface import Batch, Norm, Ops
from shardline_shard.weights.checkpoint import Checkpoint

T = TypeVar("T")


class ImageTokens(NamedTuple):
    """The rows of a pass whose embeddings come from a vision tower."""

    encodings: Tensor  # float32 [any number, (1 + deepstack levels) * hidden size]
    places: Tensor  # int32 [rows]: each row's place in `encodings`, or -1 for text


@dataclass(frozen=True)
class Decoder:
    """One shard's weights. All state of a sequence is in the batch and the caches."""

    ops: Ops[Any]
    spec: ModelSpec  # as the family gave it, whatever the checkpoint's layout
    lora_targets: LoraTargets
    embedding: Embedding
    per_layer_embedding: PerLayerEmbedding | None
    blocks: list[Block]
    final_norm: Norm
    head: LmHead

    @cached_property
    def tail(self) -> int:
        """How many of the last blocks write to no cache. Rows that need no logits can skip them."""
        shares = [isinstance(block.cache_spec, SharedKvSpec) for block in self.blocks]
        return shares[::-1].index(False)

    def find(self, kind: type[T]) -> list[T]:
        """All parts of the model of this type, such as its matmuls."""

        def within(part: object) -> Iterator[T]:
            if isinstance(part, kind):
                yield part
            elif isinstance(part, list | tuple) or is_dataclass(part):
                for inner in part if isinstance(part, list | tuple) else vars(part).values():
                    yield from within(inner)

        return list(within([self.head, self.per_layer_embedding, self.blocks]))

    def hidden(
        self,
        tokens: Tensor,
        batch: Batch,
        caches: list[LayerCache],
        group: TensorParallelGroup,
        skip_tail: bool = False,
        images: ImageTokens | None = None,
    ) -> Tensor:
        """Tokens [rows] to hidden states [rows, hidden size]. It fills the caches on the way.

        Every shard of the group must make this call, with the same tokens. With `skip_tail` it
        gives the residual stream before the tail, for `finish`.
        """
        residual, delta, context = self._embed(tokens, batch, group, images)
        count = len(self.blocks) - self.tail * skip_tail
        for level, (block, cache) in enumerate(zip(self.blocks[:count], caches, strict=False), 1):
            delta = block.forward(residual, delta, context, cache)
            self._put_images(residual, images, level)
        if skip_tail:
            return residual if delta is None else self.ops.add(residual, delta)
        return self.ops.add_norm(residual, delta, self.final_norm)

    def finish(
        self,
        residual: Tensor,
        tokens: Tensor,
        batch: Batch,
        caches: list[LayerCache],
        group: TensorParallelGroup,
    ) -> Tensor:
        """Runs the tail on some rows of a step that skipped it, and gives their hidden states."""
        context, delta = self._embed(tokens, batch, group)[2], None
        for block, cache in zip(self.blocks[-self.tail :], caches[-self.tail :], strict=True):
            delta = block.forward(residual, delta, context, cache)
        return self.ops.add_norm(residual, delta, self.final_norm)

    def _embed(
        self,
        tokens: Tensor,
        batch: Batch,
        group: TensorParallelGroup,
        images: ImageTokens | None = None,
    ) -> tuple[Tensor, Tensor | None, ForwardContext]:
        context = ForwardContext(self.ops, batch, group)
        residual, delta = self.embedding.forward(tokens, context)
        self._put_images(residual, images, 0)
        if self.per_layer_embedding:
            inputs = self.per_layer_embedding.forward(tokens, residual, context)
            context = replace(context, per_layer_inputs=inputs)
        return residual, delta, context

    def _put_images(self, residual: Tensor, images: ImageTokens | None, level: int) -> None:
        """Level 0 replaces the embeddings. Qwen3-VL adds its deepstack after the first blocks."""
        size = self.spec.hidden_size
        if images and level * size < images.encodings.shape[1]:
            features = images.encodings[:, level * size : (level + 1) * size]
            self.ops.put_rows(residual, features, images.places, add=level > 0)

    def logits(self, hidden: Tensor, batch: Batch, group: TensorParallelGroup) -> Tensor:
        """[rows, hidden size] to [rows, this shard's part of the vocabulary]."""
        return self.head.forward(hidden, ForwardContext(self.ops, batch, group))


def load_decoder(
    spec: ModelSpec,
    checkpoint: Checkpoint,
    ops: Ops[Any],
    dtype: torch.dtype,
    partition: Partition,
    quantizer: Quantizer | None = None,
    *,
    dry_run: bool = False,
    progress: Callable[[range], Iterable[int]] = iter,
    loader_class: type[LayerLoader] = LayerLoader,
) -> Decoder:
    """`progress` wraps the range of blocks, as tqdm would. LayerLoader explains the rest."""
    stored = spec.as_stored(checkpoint)
    targets = stored.lora_targets(partition)
    loader = loader_class(ops, checkpoint, dtype, quantizer, partition, spec.norm, targets, dry_run)
    embedding, head = spec.vocab.load(loader, spec.hidden_size, spec.context_length)
    per_layer = spec.per_layer_embedding
    per_layer_embedding = per_layer.load(loader, spec.hidden_size) if per_layer else None
    blocks = [
        stored.blocks[index].load(loader, spec.scope(index, partition))
        for index in progress(range(len(spec.blocks)))
    ]
    final_norm = loader.norm(spec.final_norm, spec.hidden_size)
    return Decoder(ops, spec, targets, embedding, per_layer_embedding, blocks, final_norm, head)
