"""What a step tells the shards about the cache."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class CacheUpdates:
    """The flat lists that `Step` in shard.proto defines under the same names."""

    block_updates: list[int] = field(default_factory=list)
    state_reads: list[int] = field(default_factory=list)
    state_writes: list[int] = field(default_factory=list)
