"""A pooling model in memory, with all that was decided while loading it."""

from dataclasses import dataclass
from typing import Any

import torch

from shardline_proto.pooling_files import Pooling
from shardline_shard.layers.partition import Partition
from shardline_shard.models.loaded import Model
from shardline_shard.models.pooling.encoder import Encoder
from shardline_shard.models.pooling.head import Head
from shardline_shard.models.pooling.spec import EncoderSpec
from shardline_shard.models.spec import ModelSpec
from shardline_shard.ops.interface import Ops


@dataclass(frozen=True)
class PoolingModel:
    body: Encoder | Model  # gives each token's hidden state
    pooling: Pooling
    head: Head
    pooled_size: int  # the width of the head's result
    dtype: torch.dtype
    quantization: str
    partition: Partition
    fingerprint: str
    deterministic: bool
    # A decoder's classifier reads the last token that does not have this id.
    padding_id: int | None = None

    @property
    def ops(self) -> Ops[Any]:
        return self.body.ops if isinstance(self.body, Encoder) else self.body.decoder.ops

    @property
    def spec(self) -> EncoderSpec | ModelSpec:
        return self.body.spec if isinstance(self.body, Encoder) else self.body.decoder.spec

    @property
    def layers(self) -> int:
        return len(self.body.blocks if isinstance(self.body, Encoder) else self.body.decoder.blocks)


def ops_of(model: Model | PoolingModel) -> Ops[Any]:
    return model.ops if isinstance(model, PoolingModel) else model.decoder.ops
