"""The cache manager of a replica whose shards can offload blocks to host memory or disk.

The shards own those tiers. This notes which blocks they should save, and holds the blocks that
they restore. A replica without tiers uses the base classes, and so pays for none of it.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple, TypeAlias

from shardline_router.kv_cache.block_pool import NULL_BLOCK, BlockPool
from shardline_router.kv_cache.manager import KVCacheManager
from shardline_router.kv_cache.sequence_cache import SequenceCache
from shardline_router.kv_cache.spec import CacheConfig
from shardline_router.kv_cache.states import RESERVED_BLOCKS

Key: TypeAlias = tuple[int, bytes]  # a cache group, and a block hash
Blocks: TypeAlias = dict[Key, int]  # KV blocks or snapshots, with their numbers on the device


class Prefix(NamedTuple):
    num_tokens: int
    keys: list[Key]  # of all that a hit of that length reads, in order of position
    num_kv_tokens: int  # as in PrefixHit


class SavingPool(BlockPool):
    """Notes the blocks that it evicts, and the cached ones not saved since their last use."""

    def __init__(self, size: int, evicted: Blocks) -> None:
        super().__init__(size)
        self.step = 0  # the number of the step that is being scheduled, or else of the next
        self.unsaved: dict[int, int] = {}  # oldest first, each with the `step` of its last use
        self._evicted = evicted

    def allocate(self) -> int:
        if not self._uncached and self._first_unused == self.size:
            # It is saved even if it has been before, as the tiers may have dropped it since.
            oldest = next(iter(self._evictable))
            self._evicted[self._hash_of[oldest]] = oldest
            self.unsaved.pop(oldest, None)
        return super().allocate()

    def cache(self, block: int, group: int, block_hash: bytes) -> None:
        super().cache(block, group, block_hash)
        if block in self._hash_of:
            self.unsaved[block] = self.step

    def touch(self, blocks: list[int]) -> None:
        """Or else a prefix that is always hit on the device would grow old in the tiers."""
        super().touch(blocks)
        self.unsaved.update(dict.fromkeys(blocks, self.step))

    def uncache(self, blocks: list[int]) -> None:
        super().uncache(blocks)
        for block in blocks:
            self.unsaved.pop(block, None)

    def unsaved_before(self, step: float) -> Iterator[tuple[Key, int]]:
        return ((self._hash_of[block], block) for block, at in self.unsaved.items() if at < step)

    def is_in_use(self, key: Key) -> bool:
        return self._by_hash.get(key) in self._ref_counts


class OffloadingCacheManager(KVCacheManager):
    """The shards must save `evicted` before anything that is scheduled with or after an eviction.

    Blocks that `hold` gives are only lent. When a running sequence is short of blocks, `reclaim`
    is called to release some of them, until it returns False.
    """

    def __init__(self, config: CacheConfig, num_blocks: int, num_state_blocks: int = 0) -> None:
        super().__init__(config, num_blocks, num_state_blocks)
        self.evicted: Blocks = {}
        self.reclaim: Callable[[], bool] = lambda: False
        self.pool = self._kv_pool = SavingPool(num_blocks, self.evicted)
        self._state_pool = SavingPool(num_state_blocks, self.evicted)
        if self.states:
            self.states.pool = self._state_pool
        self._pools = {group.id: self._kv_pool for group in config.kv_groups}
        self._pools |= {group.id: self._state_pool for group in config.state_groups}

    def allocate(self, cache: SequenceCache, start: int, end: int) -> bool:
        while not super().allocate(cache, start, end):
            if not self.reclaim():
                return False
        return True

    def set_step(self, step: int) -> None:
        self._kv_pool.step = self._state_pool.step = step

    def unsaved(self, before_step: float, with_rolling: bool) -> Iterator[tuple[Key, int]]:
        """See `SavingPool`. A rolling snapshot is seldom worth saving, as it is soon replaced."""
        yield from self._kv_pool.unsaved_before(before_step)
        for key, block in self._state_pool.unsaved_before(before_step):
            if with_rolling or not (self.states and self.states.rolls(key[1])):
                yield key, block

    def mark_saved(self, blocks: Blocks) -> None:
        for (group, _), block in blocks.items():
            self._pools[group].unsaved.pop(block, None)

    def longest_prefix(
        self, cache: SequenceCache, max_tokens: int, offloaded: Container[Key] = ()
    ) -> Prefix:
        """The hit that the sequence would get if the `offloaded` blocks were cached too."""

        def find(group: int, block_hash: bytes) -> int:
            is_offloaded = (group, block_hash) in offloaded
            return 0 if is_offloaded else self._pools[group].find(group, block_hash)

        size, hashes = self._block_size, cache.block_hashes
        _, hits = self._match(cache, max_tokens, find if offloaded else None)
        state_groups = self.config.state_groups_for(cache.scaling_pass)
        num_tokens = next(
            n
            for n in reversed(hits)
            if not n or all(find(g, hashes[n // size - 1]) != NULL_BLOCK for g in state_groups)
        )
        firsts = [
            (group.id, group.first_block_read(num_tokens, size))
            for group in self.config.groups_for(cache.scaling_pass)
        ]
        length = num_tokens // size
        firsts += [(group, length - 1) for group in state_groups]
        keys = [(g, hashes[i]) for i in range(length) for g, first in firsts if i >= first]
        return Prefix(num_tokens, keys, hits[-1])

    def keys_between(self, cache: SequenceCache, start: int, end: int) -> list[Key]:
        """Of all blocks and snapshots that could make a hit of `start` tokens one of `end`."""
        groups = [group.id for group in self.config.groups_for(cache.scaling_pass)]
        groups += self.config.state_groups_for(cache.scaling_pass)
        hashes = cache.block_hashes[start // self._block_size : end // self._block_size]
        return [(group, block_hash) for block_hash in hashes for group in groups]

    def missing(self, keys: Iterable[Key]) -> list[Key]:
        return [key for key in keys if self._pools[key[0]].find(*key) == NULL_BLOCK]

    def num_blocks_needed(self, cache: SequenceCache, num_tokens: int, keys: Iterable[Key]) -> int:
        """How many free KV blocks it takes to admit the sequence with a hit on these keys."""
        num_in_use = sum(map(self._kv_pool.is_in_use, keys))
        return self.config.max_blocks(num_tokens, cache.scaling_pass) - num_in_use

    def num_blocks_besides(self, cache: SequenceCache, num_tokens: int, held: Blocks) -> int:
        """The same, once all these are cached."""
        num_held = sum(self._pools[group] is self._kv_pool for group, _ in held)
        return self.config.max_blocks(num_tokens, cache.scaling_pass) - num_held

    def has_room(self, cache: SequenceCache, num_blocks: int) -> bool:
        """Whether it can hold that many more KV blocks, and a snapshot for the sequence."""
        if self.states:
            num_states = len(self.config.state_groups_for(cache.scaling_pass))
            if self._state_pool.num_free - RESERVED_BLOCKS < num_states:
                return False
        return num_blocks <= self.pool.num_free

    def hold(self, keys: list[Key]) -> Blocks:
        """Takes a reference to each key's cached block, or else to a new, empty one."""
        blocks = {key: self._pools[key[0]].find(*key) for key in keys}
        for (group, _), block in blocks.items():
            if block != NULL_BLOCK:
                self._pools[group].touch([block])
        for key, block in blocks.items():
            if block == NULL_BLOCK:
                blocks[key] = self._pools[key[0]].allocate()
        return blocks

    def cache_restored(self, blocks: Blocks) -> None:
        for key, block in blocks.items():
            self._pools[key[0]].cache(block, *key)

    def release(self, blocks: Blocks) -> None:
        for (group, _), block in reversed(blocks.items()):
            self._pools[group].free([block])
