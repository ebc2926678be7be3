"""How the layers share the KV cache.

Layers with the same window form groups, each with a block table of its own, so that a sliding
group can give pages back while a full one keeps them. All groups have room for equally many
layers, so one pool of blocks serves them all.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from shardline_shard.ops.interface import KvCache

_MOST_WASTE = 1.1  # room for layers, over layers


@dataclass(frozen=True)
class Layout:
    windows: tuple[int, ...]  # of each group; 0 is none
    depth: int  # layers in a group
    places: tuple[tuple[int, int], ...]  # each layer's group, and its place there

    @classmethod
    def of(cls, windows: Sequence[int]) -> "Layout":
        counts = Counter(windows)
        depth = max(
            size
            for size in range(1, len(windows) + 1)
            if sum(count + -count % size for count in counts.values()) <= _MOST_WASTE * len(windows)
            and size <= max(counts.values())
        )
        groups = [window for window in sorted(counts) for _ in range(0, counts[window], depth)]
        places = []
        for layer, window in enumerate(windows):
            group, place = divmod(windows[:layer].count(window), depth)
            places.append((groups.index(window) + group, place))
        return cls(tuple(groups), depth, tuple(places))


@dataclass(frozen=True)
class LayerCache:
    pages: KvCache
    group: int
    rope: Tensor | None  # [position, cosines | sines]
