"""A model's architecture: all that config.json says about it, and no weights."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from shardline_shard.layers.attention import AttentionSpec
from shardline_shard.layers.base import LayerSpec
from shardline_shard.layers.block import BlockSpec
from shardline_shard.layers.latent_attention import LatentAttentionSpec
from shardline_shard.layers.loader import NormSpec
from shardline_shard.layers.lora_targets import LoraTargets
from shardline_shard.layers.partition import Partition
from shardline_shard.layers.per_layer_embedding import PerLayerEmbeddingSpec
from shardline_shard.layers.projection import Scope
from shardline_shard.layers.vocab import VocabSpec
from shardline_shard.weights.checkpoint import Checkpoint

L = TypeVar("L", bound=LayerSpec[Any])
AnyLayer: type[Any] = LayerSpec


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """What a family returns. Names are those of transformers' modules, by default Llama's."""

    architecture: str
    context_length: int
    hidden_size: int
    vocab: VocabSpec
    blocks: tuple[BlockSpec, ...]
    norm: NormSpec
    prefixes: tuple[str, ...] = ("model.",)  # before every name, though some tools leave them out
    blocks_name: str = "layers"
    final_norm: str = "norm"
    per_layer_embedding: PerLayerEmbeddingSpec | None = None
    # M-RoPE: how many of RoPE's frequencies turn by an image token's time, height and width.
    mrope_sections: tuple[int, ...] = ()
    pad_id: int = 0  # the token whose per-layer embedding an image token has

    @property
    def vocab_size(self) -> int:
        return self.vocab.size

    @property
    def attentions(self) -> list[AttentionSpec | LatentAttentionSpec]:
        return [*self.layers(AttentionSpec), *self.layers(LatentAttentionSpec)]

    @property
    def head_size_divisor(self) -> int:
        """Divides the size of every head in the KV cache, and of both parts of a latent one."""
        sizes = [layer.head_size for layer in self.layers(AttentionSpec)]
        for latent in self.layers(LatentAttentionSpec):
            sizes += latent.rope_size, latent.latent_size
        return math.gcd(*sizes)

    def scope(self, index: int, partition: Partition) -> Scope:
        return Scope(f"{self.blocks_name}.{index}.", self.hidden_size, partition)

    def layers(self, kind: type[L]) -> Iterator[L]:
        return (layer for block in self.blocks for layer in block.layers if isinstance(layer, kind))

    def map_layers(self, kind: type[L], change: Callable[[int, L], LayerSpec[Any]]) -> "ModelSpec":
        """Replaces each layer of this kind by change(its block's index, the layer)."""

        def changed(index: int, layer: LayerSpec[Any]) -> LayerSpec[Any]:
            return change(index, layer) if isinstance(layer, kind) else layer

        blocks = [block.map_layers(partial(changed, i)) for i, block in enumerate(self.blocks)]
        return replace(self, blocks=tuple(blocks))

    def with_layers(self, kind: type[L], **fields: Any) -> "ModelSpec":
        """Sets these fields in every layer of this kind."""
        return self.map_layers(kind, lambda _, layer: replace(layer, **fields))

    def with_blocks(self, **fields: Any) -> "ModelSpec":
        """Sets these fields in every block."""
        return replace(self, blocks=tuple(replace(block, **fields) for block in self.blocks))

    def as_stored(self, checkpoint: Checkpoint) -> "ModelSpec":
        """With each layer in the checkpoint's layout."""
        return self.map_layers(
            AnyLayer, lambda i, layer: layer.as_stored(checkpoint, self.scope(i, Partition()))
        )

    def in_gptq_layout(self) -> "ModelSpec":
        return self.map_layers(AnyLayer, lambda _, layer: replace(layer, **layer.gptq_layout))

    def layouts(self) -> Iterator["ModelSpec"]:
        """Versions of this spec that, between them, have every layer in each of its layouts."""
        for n in range(max(len(layer.layouts()) for layer in self.layers(AnyLayer))):
            yield self._in_layout(n)

    def _in_layout(self, n: int) -> "ModelSpec":
        return self.map_layers(AnyLayer, lambda _, layer: layer.layouts()[: n + 1][-1])

    def lora_targets(self, partition: Partition) -> LoraTargets:
        """A module has the same number in every layout."""
        targets, vocab = LoraTargets(), self.vocab
        embedding = vocab.embedding_lora_slice(self.hidden_size, partition)
        targets.add(0, [embedding], first_id=embedding.columns.start)
        for index, block in enumerate(self.blocks):
            for slices in block.lora_slices(self.scope(index, partition)):
                targets.add(index, slices)
        if per_layer := self.per_layer_embedding:
            targets.add(0, [per_layer.projection(self.hidden_size)])
        head = vocab.table_slice(vocab.head, self.hidden_size, partition)
        targets.add(len(self.blocks) - 1, [head])
        return targets
