"""A model in memory, with all that was decided while loading it."""

from dataclasses import dataclass
from functools import cached_property

import torch

from shardline_shard.layers.partition import Partition
from shardline_shard.models.cache import CacheLayout
from shardline_shard.models.decoder import Decoder
from shardline_shard.models.vision import Tower
from shardline_shard.ops.interface import KvFormat
from shardline_shard.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    dtype: torch.dtype
    kv_format: KvFormat
    quantization: str  # empty for float weights
    checkpoint: Checkpoint  # DoRA adapters read the base weights from it
    partition: Partition
    fingerprint: str  # equal on shards that hold parts of the same model
    deterministic: bool = False  # --deterministic was given
    tower: Tower | None = None  # None if the model takes only text

    @cached_property
    def layout(self) -> CacheLayout:
        specs = [block.cache_spec for block in self.decoder.blocks]
        return CacheLayout(specs, self.kv_format)
