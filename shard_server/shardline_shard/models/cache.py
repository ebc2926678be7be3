"""Turns the layers' cache specs into cache groups for the router, and into tensors.

Attention layers with the same window form groups. Each group has its own block table, so a sliding
group can free blocks that a full one must keep. All these groups hold equally many layers, so one
pool of blocks serves them all. The recurrent layers form one more group, with a pool of its own.

If some layers have narrower keys than others, as in Gemma 4, several of them count as one.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_proto import shard_pb2 as pb
from shardline_shard.layers.cache_spec import (
    AttentionCache,
    CacheSpec,
    KvCacheSpec,
    LayerCache,
    SharedKvSpec,
    StateCacheSpec,
)
from shardline_shard.layers.rope import Rope
from shardline_shard.ops.interface import KvFormat, Ops

_MAX_PADDING = 1.1  # groups are padded to equal size, up to this many times the layers there are


@dataclass(frozen=True)
class KvGroups:
    windows: tuple[int, ...]  # of each group; 0 is full attention
    layers_per_group: int
    places: tuple[tuple[int, int], ...]  # each attention layer's group, and its index in the group

    @classmethod
    def of(cls, windows: Sequence[int]) -> "KvGroups":
        """The fewest groups for layers with these windows."""
        counts = Counter(windows)
        per_group = max(
            size
            for size in range(1, max(counts.values()) + 1)
            if sum(n + -n % size for n in counts.values()) <= _MAX_PADDING * len(windows)
        )
        groups = [window for window in sorted(counts) for _ in range(0, counts[window], per_group)]
        places = []
        for layer, window in enumerate(windows):
            group, index = divmod(windows[:layer].count(window), per_group)
            places.append((groups.index(window) + group, index))
        return cls(tuple(groups), per_group, tuple(places))


@dataclass(frozen=True)
class Caches:
    by_layer: list[LayerCache]  # one for each block
    kv_memory: list[Tensor]  # uint8 [blocks, bytes]: all that the attention layers' caches view
    states: list[Tensor]  # the recurrent layers' caches again, stacked: [layers, blocks, ...]
    rope_tables: list[Tensor]  # those that the attention layers have, each once


def _bundle(specs: dict[int, KvCacheSpec]) -> list[dict[int, KvCacheSpec]]:
    """Takes layers of one window together while their keys are no wider than the widest layer's."""
    widest = max(spec.unsplit_width for spec in specs.values())
    bundles: list[dict[int, KvCacheSpec]] = []
    latest: dict[int, dict[int, KvCacheSpec]] = {}  # by window
    for index, spec in specs.items():
        bundle = latest.get(spec.window)
        if not bundle or sum(s.unsplit_width for s in (spec, *bundle.values())) > widest:
            bundles.append(bundle := {})
        bundle[index], latest[spec.window] = spec, bundle
    return bundles


class CacheLayout:
    """How one shard lays out the caches of a model's mixers."""

    def __init__(self, specs: list[CacheSpec], kv_format: KvFormat) -> None:
        self._specs, self._kv_format = specs, kv_format
        self._state_counts = Counter(
            shape for spec in specs if isinstance(spec, StateCacheSpec) for shape in spec.shapes
        )
        kv_specs = {i: spec for i, spec in enumerate(specs) if isinstance(spec, KvCacheSpec)}
        self.heads = list(dict.fromkeys(spec.heads for spec in kv_specs.values()))  # of each kind
        self._bundles = _bundle(kv_specs)
        self._bundle_bytes = max(
            sum(kv_format.block_bytes(spec.heads) for spec in bundle.values())
            for bundle in self._bundles
        )
        self._kv_groups = KvGroups.of([next(iter(b.values())).window for b in self._bundles])
        self.windows = self._kv_groups.windows
        # The index of the recurrent group, if there is one.
        self.state_group = len(self.windows) if self._state_counts else None
        self.groups_per_pass = len(self.windows) + bool(self._state_counts)

    @property
    def kv_block_bytes(self) -> int:
        return self._kv_groups.layers_per_group * self._bundle_bytes

    @property
    def state_block_bytes(self) -> int:
        values = sum(count * math.prod(shape) for shape, count in self._state_counts.items())
        return values * torch.float32.itemsize

    def groups(self) -> list[pb.CacheGroup]:
        """The main pass's groups, then the same again for X-LoRA's scaling pass."""
        kinds = [
            (pb.CacheGroup.SLIDING if window else pb.CacheGroup.FULL, window, self.kv_block_bytes)
            for window in self.windows
        ]
        if self._state_counts:
            kinds.append((pb.CacheGroup.RECURRENT, 0, self.state_block_bytes))
        return [
            pb.CacheGroup(kind=kind, window=window, block_bytes=size, scaling_pass=scaling_pass)
            for scaling_pass in (False, True)
            for kind, window, size in kinds
        ]

    def allocate(
        self,
        ops: Ops[Any],
        kv_blocks: int,
        state_blocks: int,
        max_tokens: int,
        spare_rope_rows: int = 0,
    ) -> Caches:
        """For sequences of at most `max_tokens`. The spare rows follow those of the positions."""
        ropes = {spec.rope for bundle in self._bundles for spec in bundle.values() if spec.rope}
        tables = {
            rope: pad(rope.table(max_tokens), (0, 0, 0, spare_rope_rows)).to(ops.device)
            for rope in ropes
        }
        # Layers at the same index of different groups share a tensor, but never a block of it.
        kv_memory = [
            ops.allocate_kv_memory(kv_blocks, self._bundle_bytes)
            for _ in range(self._kv_groups.layers_per_group)
        ]
        attention = self._attention_caches(ops, kv_memory, tables)
        blocks = max(1, state_blocks)  # a dry run asks for none
        stacks = {
            shape: ops.allocate_state(count * blocks, shape).unflatten(0, (count, blocks))
            for shape, count in self._state_counts.items()
        }
        states = {shape: iter(stack) for shape, stack in stacks.items()}
        by_layer: list[LayerCache] = [
            [next(states[shape]) for shape in spec.shapes]
            if isinstance(spec, StateCacheSpec)
            else attention.get(spec.block if isinstance(spec, SharedKvSpec) else index)
            for index, spec in enumerate(self._specs)
        ]
        return Caches(by_layer, kv_memory, list(stacks.values()), list(tables.values()))

    def _attention_caches(
        self, ops: Ops[Any], kv_memory: list[Tensor], rope_tables: dict[Rope, Tensor]
    ) -> dict[int, AttentionCache]:
        """By the index of the decoder block."""
        caches = {}
        for bundle, (group, place) in zip(self._bundles, self._kv_groups.places, strict=True):
            free = kv_memory[place]
            for index, spec in bundle.items():
                size = self._kv_format.block_bytes(spec.heads)
                kv, free = (
                    ops.kv_cache_in(free[:, :size], spec.heads, self._kv_format),
                    free[:, size:],
                )
                caches[index] = AttentionCache(
                    kv, group, rope_tables[spec.rope] if spec.rope else None
                )
        return caches
