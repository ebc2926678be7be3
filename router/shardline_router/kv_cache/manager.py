"""Gives sequences their cache, so that the scheduler can think in tokens alone."""

from collections.abc import Callable
from typing import NamedTuple

from shardline_router.core.tiles import span_across
from shardline_router.kv_cache.block_pool import NULL_BLOCK, BlockPool
from shardline_router.kv_cache.sequence_cache import SequenceCache
from shardline_router.kv_cache.spec import CacheConfig
from shardline_router.kv_cache.states import StateManager
from shardline_router.kv_cache.updates import CacheUpdates


class PrefixHit(NamedTuple):
    num_tokens: int
    tables: list[list[int]]
    blocks: list[int]  # those in the tables
    num_kv_tokens: int  # more than num_tokens if the KV cache goes on past the last snapshot


class KVCacheManager:
    """Owns one replica's blocks, block tables, recurrent states and prefix cache.

    A step starts with `begin_step`, and what the later calls change goes into the updates that it
    returned. A sequence enters by `find_prefix`, `can_admit` and `admit`, all in the step of its
    first chunk. Each chunk needs one `allocate`, and starts where the last one ended. After
    `allocate_draft` the sequence gets no other chunk until `accept_draft` or `undo_chunk`. `free`
    may come at any time, except while a step with a chunk of that sequence is being scheduled.

    The manager relies on three promises of the shards. They run every step, even one whose results
    will be dropped. They run steps in order, so a freed block can be reused while steps that read
    it are in flight. And within a step they store all keys and values before they read any, so a
    KV block is a prefix hit as soon as the chunk that fills it is scheduled.

    Only confirmed tokens are ever cached: never a placeholder, and never an unverified draft.
    """

    def __init__(self, config: CacheConfig, num_blocks: int, num_state_blocks: int = 0) -> None:
        self.config, self.pool = config, BlockPool(num_blocks)
        self.states = StateManager(config, num_state_blocks) if config.state_groups else None
        self._block_size = config.block_size
        self._has_windows = any(group.window for group in config.kv_groups)
        self._updates = CacheUpdates()

    def begin_step(self) -> CacheUpdates:
        self._updates = CacheUpdates()
        if self.states:
            self.states.begin_step(self._updates)
        return self._updates

    def num_hit_tokens(self, cache: SequenceCache, max_tokens: int) -> int:
        """How many of its first `max_tokens` tokens the sequence would not have to compute."""
        _, kv_hits = self._match(cache, max_tokens)
        return self.states.longest_hit(cache, kv_hits) if self.states else kv_hits[-1]

    def find_prefix(self, cache: SequenceCache, max_tokens: int) -> PrefixHit | None:
        """The longest cached prefix of up to `max_tokens` tokens, which may be empty.

        With recurrent layers it may give None, which means to try again in the next step. Either
        state blocks are about to be freed, or this step will write a snapshot that the sequence can
        start from. This call may itself add that snapshot to another sequence's chunk.
        """
        tables, kv_hits = self._match(cache, max_tokens)
        num_tokens = self.states.find_prefix(cache, kv_hits) if self.states else kv_hits[-1]
        if num_tokens is None:
            return None
        for group, table in zip(self.config.groups_for(cache.scaling_pass), tables, strict=True):
            first = group.first_block_read(num_tokens, self._block_size)
            table[:] = [NULL_BLOCK] * first + table[first : num_tokens // self._block_size]
        blocks = [block for table in tables for block in table if block != NULL_BLOCK]
        return PrefixHit(num_tokens, tables, blocks, kv_hits[-1])

    def can_admit(self, cache: SequenceCache, hit: PrefixHit, num_tokens: int) -> bool:
        """Whether the free blocks hold all `num_tokens`. Chunks allocate only what they need, but
        a prefill that cannot finish would be wasted."""
        if self.states and not self.states.can_admit(cache):
            return False
        needed = self.config.max_blocks(num_tokens, cache.scaling_pass) - len(hit.blocks)
        return needed <= self.pool.num_free - self.pool.count_evictable(hit.blocks)

    def admit(self, cache: SequenceCache, slot: int, hit: PrefixHit) -> None:
        self.pool.touch(hit.blocks)
        cache.slot, cache.tables, cache.num_cached_blocks = slot, hit.tables, len(hit.tables[0])
        for group, table in zip(
            self.config.groups_for(cache.scaling_pass), hit.tables, strict=True
        ):
            self._updates.block_updates += [
                number
                for index, block in enumerate(table)
                if block != NULL_BLOCK
                for number in (slot, group.id, index, block)
            ]
        if self.states:
            self.states.admit(cache, hit.num_tokens, hit.num_kv_tokens)

    def allocate(self, cache: SequenceCache, start: int, end: int) -> bool:
        """Provides for the chunk of tokens from `start` to `end`. If too few blocks are free, it
        allocates nothing and returns False."""
        if self._has_windows:
            self._free_before_windows(cache, start)
        if missing := -(-end // self._block_size) - len(cache.tables[0]):
            if missing * len(cache.tables) > self.pool.num_free:
                return False
            self._append_blocks(cache, missing)
        if end // self._block_size > cache.num_cached_blocks:
            self._cache_full_blocks(cache, end)
        if self.states:
            self.states.allocate(cache, start, end)
        return True

    def allocate_draft(self, cache: SequenceCache, start: int, end: int, num_tokens: int) -> int:
        """Extends the sequence's chunk in this step, from `start` to `end`, by up to `num_tokens`
        draft tokens. Returns how many the free blocks allowed.

        A draft token can fill its whole chunk with NaNs. So the chunk's blocks leave the prefix
        cache until `accept_draft`, and if one has already been hit, the chunk gets no draft.
        """
        first = start // self._block_size
        written = [block for table in cache.tables for block in table[first:]]
        if any(map(self.pool.is_shared, written)):
            return 0
        length = len(cache.tables[0])
        max_length = length + self.pool.num_free // len(cache.tables)
        num_tokens = min(num_tokens, max_length * self._block_size - end)
        if self.states:
            num_tokens = self.states.allocate_draft(cache, num_tokens)
        self._append_blocks(cache, self.config.blocks_for(end + num_tokens) - length)
        if num_tokens:
            self.pool.uncache(written)
            cache.num_cached_blocks = min(cache.num_cached_blocks, first)
            cache.unverified_from = start
        return num_tokens

    def accept_draft(self, cache: SequenceCache, end: int) -> None:
        """Keeps the drafted chunk up to `end`, and frees what its rejected tokens took."""
        cache.unverified_from = None
        self._truncate(cache, end)
        self._cache_full_blocks(cache, end)
        if self.states:
            self.states.accept_draft(cache, end)

    def undo_chunk(self, cache: SequenceCache, start: int) -> None:
        """Forgets the whole drafted chunk that began at `start`, as its cache may hold NaNs."""
        cache.unverified_from = None
        self._truncate(cache, start)
        if self.states:
            self.states.undo_chunk(cache, start)

    def free(self, cache: SequenceCache, num_computed_tokens: int) -> None:
        """Frees all that the sequence holds. Its full blocks stay cached until they are evicted."""
        if cache.unverified_from is not None:
            num_computed_tokens, cache.unverified_from = cache.unverified_from, None
        self._cache_full_blocks(cache, num_computed_tokens)
        by_position = zip(*cache.tables, strict=True)
        self.pool.free([block for blocks in by_position for block in blocks if block != NULL_BLOCK])
        cache.tables, cache.num_cached_blocks = [], 0
        if self.states:
            self.states.free(cache)

    def _match(
        self, cache: SequenceCache, max_tokens: int, find: Callable[[int, bytes], int] | None = None
    ) -> tuple[list[list[int]], list[int]]:
        """Looks the sequence's KV blocks up. Returns a table for each group, and the rising lengths
        of the prefixes after which every group has all that the next token reads."""
        block_size, groups = self._block_size, self.config.groups_for(cache.scaling_pass)
        find = find or self.pool.find
        cache.hash_full_blocks(block_size)
        block_hashes = cache.block_hashes[: min(max_tokens, cache.max_shared_tokens) // block_size]
        tables: list[list[int]] = [[] for _ in groups]
        hits = [0]
        last_misses = [-1] * len(groups)
        for length, block_hash in enumerate(block_hashes, 1):
            is_hit = True
            for index, group in enumerate(groups):
                tables[index].append(block := find(group.id, block_hash))
                if block == NULL_BLOCK:
                    if not group.window:
                        return tables, hits
                    last_misses[index] = length - 1
                if last_misses[index] >= group.first_block_read(length * block_size, block_size):
                    is_hit = False
            if cache.tiles_see_ahead and span_across(cache.tiles, length * block_size):
                is_hit = False
            if is_hit:
                hits.append(length * block_size)
        return tables, hits

    def _append_blocks(self, cache: SequenceCache, count: int) -> None:
        groups, updates = self.config.groups_for(cache.scaling_pass), self._updates.block_updates
        for _ in range(count):
            for group, table in zip(groups, cache.tables, strict=True):
                block = self.pool.allocate()
                updates += cache.slot, group.id, len(table), block
                table.append(block)

    def _truncate(self, cache: SequenceCache, num_tokens: int) -> None:
        length = self.config.blocks_for(num_tokens)
        for table in cache.tables:
            self.pool.free(table[length:])
            del table[length:]

    def _free_before_windows(self, cache: SequenceCache, position: int) -> None:
        """Frees the blocks that no token from `position` on attends to."""
        groups = self.config.groups_for(cache.scaling_pass)
        for group, table in zip(groups, cache.tables, strict=True):
            index = group.first_block_read(position, self._block_size) - 1
            while index >= 0 and table[index] != NULL_BLOCK:
                self.pool.free([table[index]])
                table[index] = NULL_BLOCK
                index -= 1

    def _cache_full_blocks(self, cache: SequenceCache, num_computed_tokens: int) -> None:
        num_tokens = min(num_computed_tokens, len(cache.tokens), cache.max_shared_tokens)
        num_full_blocks = num_tokens // self._block_size
        if num_full_blocks <= cache.num_cached_blocks:
            return
        cache.hash_full_blocks(self._block_size)
        groups = self.config.groups_for(cache.scaling_pass)
        for group, table in zip(groups, cache.tables, strict=True):
            for index in range(cache.num_cached_blocks, num_full_blocks):
                if table[index] != NULL_BLOCK:
                    self.pool.cache(table[index], group.id, cache.block_hashes[index])
        cache.num_cached_blocks = num_full_blocks
