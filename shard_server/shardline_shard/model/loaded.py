from dataclasses import dataclass
from typing import Any

import torch

from shardline_shard.model.decoder import Decoder
from shardline_shard.ops.interface import BLOCK_SIZE


@dataclass(frozen=True)
class Model:
    decoder: Decoder[Any]
    dtype: torch.dtype
    kv_dtype: torch.dtype
    quantization: str
    rank: int
    proportions: tuple[float, ...]  # of all the shards
    fingerprint: str  # equal on shards that hold parts of the same model

    @property
    def block_bytes(self) -> int:
        heads = self.decoder.heads
        values = len(self.decoder.layers) * 2 * heads.kv * (heads.size + -heads.size % 16)
        return values * BLOCK_SIZE * self.kv_dtype.itemsize
