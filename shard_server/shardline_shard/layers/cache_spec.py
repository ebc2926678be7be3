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
    unsplit_width: int  # of the keys of all shards, by which they all group their layers alike


@dataclass(frozen=True)
class SharedKvSpec:
    """The layer stores nothing, and gets an earlier block's AttentionCache."""

    block: int


@dataclass(frozen=True)
class AttentionCache:
    kv: KvCache
    group: int  # which of a sequence's block tables this layer uses
    rope_table: Tensor | None  # [position, cosines | sines]


@dataclass(frozen=True)
class StateCacheSpec:
    """float32 states for each sequence. The layer's forward pass gets [blocks, *shape] of each."""

    shapes: tuple[tuple[int, ...], ...]  # on this shard


# None is for a block that has no mixer.
CacheSpec: TypeAlias = KvCacheSpec | SharedKvSpec | StateCacheSpec | None
LayerCache: TypeAlias = AttentionCache | list[Tensor] | None
