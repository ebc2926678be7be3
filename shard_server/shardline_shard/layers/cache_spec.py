"""What a layer keeps from one step to the next. `models/cache.py` allocates it."""

from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from shardline_shard.layers.rope import Rope
from shardline_shard.ops.interface import Heads, KvCache


@dataclass(frozen=True)
class KvCacheSpec:
    """A key and a value for each token. The layer's forward pass gets an AttentionCache."""

    heads: Heads  # on this shard
    window: int  # how many of the latest tokens are read; 0 is all of them
    rope: Rope | None  # its table, like the cache, depends on the server's context length


@dataclass(frozen=True)
class AttentionCache:
    kv: KvCache
    group: int  # which of a sequence's block tables this layer uses
    rope_table: Tensor | None  # [position, cosines | sines]


@dataclass(frozen=True)
class StateCacheSpec:
    """One float32 state for each sequence. The layer's forward pass gets [blocks, *shape]."""

    shape: tuple[int, ...]  # on this shard


CacheSpec: TypeAlias = KvCacheSpec | StateCacheSpec
LayerCache: TypeAlias = AttentionCache | Tensor
