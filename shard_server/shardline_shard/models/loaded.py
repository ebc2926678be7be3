from dataclasses import dataclass
from typing import Any

import torch

from shardline_shard.models.cache import LayerCache, Layout
from shardline_shard.models.decoder import Decoder
from shardline_shard.models.partition import Partition
from shardline_shard.ops.interface import BLOCK_SIZE, KvFormat
from shardline_shard.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Model:
    decoder: Decoder[Any]
    dtype: torch.dtype
    kv: KvFormat
    quantization: str
    checkpoint: Checkpoint
    share: Partition
    fingerprint: str  # equal on shards that hold parts of the same model

    @property
    def rank(self) -> int:
        return self.share.rank

    @property
    def proportions(self) -> tuple[float, ...]:
        return self.share.proportions

    @property
    def layout(self) -> Layout:
        return Layout.of([layer.window for layer in self.decoder.spec.layers])

    @property
    def block_bytes(self) -> int:
        heads = self.decoder.heads
        return self.layout.depth * BLOCK_SIZE * heads.kv * self.kv.token_bytes(heads.size)

    def cache(self, blocks: int, length: int) -> list[LayerCache]:
        """For sequences of at most `length` tokens."""
        ops, layers, layout = self.decoder.ops, self.decoder.spec.layers, self.layout
        pages = [
            ops.allocate_kv_cache(blocks, self.decoder.heads, self.kv) for _ in range(layout.depth)
        ]
        ropes = {layer.rope for layer in layers}
        tables = {rope: rope.table(length).to(ops.device) if rope else None for rope in ropes}
        return [
            LayerCache(pages[place], group, tables[layer.rope])
            for layer, (group, place) in zip(layers, layout.places, strict=True)
        ]
