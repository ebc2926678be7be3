"""The forward pass of every family. It knows nothing of devices or file formats."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.layers.block import Block
from shardline_shard.layers.cache_spec import LayerCache
from shardline_shard.layers.context import ForwardContext
from shardline_shard.layers.loader import LayerLoader
from shardline_shard.layers.lora_targets import LoraTargets
from shardline_shard.layers.partition import Partition
from shardline_shard.layers.quantizing import Quantizer
from shardline_shard.layers.vocab import Embedding, LmHead
from shardline_shard.models.spec import ModelSpec
from shardline_shard.ops.interface import Batch, Norm, Ops
from shardline_shard.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Decoder:
    """One shard's weights. All state of a sequence is in the batch and the caches."""

    ops: Ops[Any]
    spec: ModelSpec  # as the family gave it, whatever the checkpoint's layout
    lora_targets: LoraTargets
    embedding: Embedding
    blocks: list[Block]
    final_norm: Norm
    head: LmHead

    def hidden(
        self, tokens: Tensor, batch: Batch, caches: list[LayerCache], group: TensorParallelGroup
    ) -> Tensor:
        """Tokens [rows] to hidden states [rows, hidden size]. It fills the caches on the way.

        Every shard of the group must make this call, with the same tokens.
        """
        context = ForwardContext(self.ops, batch, group)
        residual, delta = self.embedding.forward(tokens, context)
        for block, cache in zip(self.blocks, caches, strict=True):
            delta = block.forward(residual, delta, context, cache)
        return self.ops.add_norm(residual, delta, self.final_norm)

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
    blocks = [
        stored.blocks[index].load(loader, spec.scope(index, partition))
        for index in progress(range(len(spec.blocks)))
    ]
    final_norm = loader.norm(spec.final_norm, spec.hidden_size)
    return Decoder(ops, spec, targets, embedding, blocks, final_norm, head)
