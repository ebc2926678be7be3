"""The cache of recurrent layers: one state for each running sequence, and snapshots of states.

A state stands for all tokens so far, and cannot be cut back. So a prefix hit needs a *snapshot*,
which is a copy of the state at a block edge, cached under the hash of the block that ends there.
Snapshots are taken where another request is likely to continue:

- At the prompt's last two block edges. The next turn's template may drop the prompt's end.
- At a *fork*: where a request's *KV hit* ends, if there was no snapshot there. The KV hit is the
  prefix that the attention groups alone could serve.
- At the latest edge that a sequence has passed, for the next turn or to resume after a preemption.
  This one *rolls*: it is dropped when the sequence has a later snapshot, unless it has been hit.
"""

from dataclasses import dataclass, field

from shardline_router.kv_cache.block_pool import NULL_BLOCK, BlockPool
from shardline_router.kv_cache.sequence_cache import SequenceCache
from shardline_router.kv_cache.spec import CacheConfig
from shardline_router.kv_cache.updates import CacheUpdates

# Snapshots and drafts leave this many blocks free, so that they cannot starve admission. A new
# sequence needs its own state and the snapshot that it starts from, in up to two groups.
RESERVED_BLOCKS = 4


@dataclass(slots=True, eq=False)
class _Running:
    """An admitted sequence. Each list of blocks has one for each of its groups."""

    cache: SequenceCache
    groups: tuple[int, ...]
    blocks: list[int]  # its state, which each chunk updates in place
    source: list[int]  # what its next chunk reads: `blocks`, a snapshot, or nothing at position 0
    lasting_edges: set[int]  # the token counts at which it takes snapshots that do not roll
    rolling_hash: bytes = b""

    # Of its latest chunk, without the draft.
    start: int = 0
    end: int = 0
    is_in_place: bool = False  # whether it read `blocks`
    write_offset: int = 0  # where `state_writes` has its write to `blocks`
    draft_states: list[list[int]] = field(default_factory=list)  # after 0, 1, ... draft tokens


@dataclass(slots=True, eq=False)
class _Snapshot:
    """One that a step writes, but that is not cached yet."""

    running: _Running
    num_tokens: int
    blocks: list[int]


class StateManager:
    """The part of `KVCacheManager` that serves recurrent groups, under the same contract.

    Snapshots are best effort. One is skipped if blocks are short, and never causes a preemption.
    It is cached at the start of a later step than the one that writes it, once its tokens are
    confirmed. Until then it holds its blocks, and afterwards it is evicted like a KV block.
    """

    def __init__(self, config: CacheConfig, num_blocks: int) -> None:
        self.pool = BlockPool(num_blocks)
        self._config, self._block_size = config, config.block_size
        self._running: dict[SequenceCache, _Running] = {}
        self._num_running_blocks = 0
        self._pending: list[_Snapshot] = []
        self._rolling_hashes: set[bytes] = set()
        # Of the step that is being scheduled.
        self._updates = CacheUpdates()
        self._passing_edges: list[_Running] = []  # those whose chunk reaches a block edge
        self._hit_blocks: list[int] = []  # held, as no other chunk may write what a chunk reads

    def begin_step(self, updates: CacheUpdates) -> None:
        self._updates, self._passing_edges = updates, []
        self.pool.free(self._hit_blocks)
        self._hit_blocks = []
        pending, self._pending = self._pending, []
        for snapshot in pending:
            rolls = snapshot.num_tokens not in snapshot.running.lasting_edges
            num_confirmed = len(snapshot.running.cache.tokens)
            # A rolling snapshot replaces the previous one, so it waits until the sequence could
            # resume from it. Resuming recomputes the last confirmed token, which must lie past it.
            if snapshot.num_tokens <= (num_confirmed - 1 if rolls else num_confirmed):
                self._drop_rolling(snapshot.running)
                self._cache(snapshot, rolls)
            else:
                self._pending.append(snapshot)

    def longest_hit(self, cache: SequenceCache, kv_hits: list[int]) -> int:
        """The last of these rising token counts, the first of which is 0, that has a snapshot."""
        groups = self._config.state_groups_for(cache.scaling_pass)
        return next(
            n for n in reversed(kv_hits) if not n or self._find(groups, self._block_hash(cache, n))
        )

    def find_prefix(self, cache: SequenceCache, kv_hits: list[int]) -> int | None:
        """The hit to admit the sequence with, or None if it should wait for the next step."""
        num_groups = len(self._config.state_groups_for(cache.scaling_pass))
        blocks_for_hit = 2 * num_groups  # its own state, and the snapshot that it reads
        # Pending snapshots, drafts and other sequences' hits free their blocks in a step or two.
        num_free_soon = self.pool.size - self._num_running_blocks
        # With too few blocks for a hit, the sequence starts from its first token.
        hit = 0
        if num_free_soon >= blocks_for_hit:
            hit = self.longest_hit(cache, kv_hits)
            if hit < kv_hits[-1] and self._request_fork_snapshot(cache, kv_hits[-1]):
                return None  # the next step has a longer hit
        needed = blocks_for_hit if hit else num_groups
        if self.pool.num_free < needed <= num_free_soon:
            return None  # waiting for those blocks is cheaper than a preemption
        return hit

    def rolls(self, block_hash: bytes) -> bool:
        return block_hash in self._rolling_hashes

    def can_admit(self, cache: SequenceCache) -> bool:
        return len(self._config.state_groups_for(cache.scaling_pass)) <= self.pool.num_free

    def admit(self, cache: SequenceCache, num_hit_tokens: int, num_kv_hit_tokens: int) -> None:
        groups, source = self._config.state_groups_for(cache.scaling_pass), []
        if num_hit_tokens:
            source = self._find(groups, block_hash := self._block_hash(cache, num_hit_tokens))
            self._rolling_hashes.discard(block_hash)
            self.pool.touch(source)
            self._hit_blocks += source
        last_edge = cache.prompt_length // self._block_size * self._block_size
        lasting_edges = {last_edge - self._block_size, last_edge, num_kv_hit_tokens}
        self._running[cache] = _Running(
            cache, groups, self._allocate(groups), source, lasting_edges
        )
        self._num_running_blocks += len(groups)

    def allocate(self, cache: SequenceCache, start: int, end: int) -> None:
        running = self._running[cache]
        for group, block in zip(running.groups, running.source, strict=False):
            self._updates.state_reads += cache.slot, group, block
        running.start, running.end = start, end
        running.is_in_place, running.source = running.source is running.blocks, running.blocks
        running.write_offset = len(self._updates.state_writes)
        self._write(running, end, running.blocks)
        if (latest_edge := end - end % self._block_size) > start:
            self._passing_edges.append(running)
            for edge in sorted(running.lasting_edges | {latest_edge}):
                if start < edge <= end:
                    self._take_snapshot(running, edge)

    def allocate_draft(self, cache: SequenceCache, num_tokens: int) -> int:
        """The chunk no longer overwrites the state that it reads, so that it can be undone. It
        writes a new state for each number of draft tokens that may be accepted."""
        running = self._running[cache]
        num_tokens = min(num_tokens, self._num_spare_states(running) - 1)
        # A chunk that starts from a snapshot could not be undone, as that may be evicted.
        if num_tokens <= 0 or not running.is_in_place:
            return 0
        running.draft_states = [self._allocate(running.groups) for _ in range(num_tokens + 1)]
        # Redirects the write that `allocate` added. Each is (slot, group, num_tokens, block).
        for index, block in enumerate(running.draft_states[0]):
            self._updates.state_writes[running.write_offset + 4 * index + 3] = block
        for length, blocks in enumerate(running.draft_states[1:], running.end + 1):
            self._write(running, length, blocks)
            if length % self._block_size == 0:
                self._take_snapshot(running, length)
        return num_tokens

    def accept_draft(self, cache: SequenceCache, end: int) -> None:
        running = self._running[cache]
        states, index = running.draft_states, end - running.end
        running.blocks, states[index] = states[index], running.blocks
        running.source = running.blocks
        self._roll_back(running, end)

    def undo_chunk(self, cache: SequenceCache, start: int) -> None:
        self._roll_back(self._running[cache], start)

    def free(self, cache: SequenceCache) -> None:
        running = self._running.pop(cache)
        # An unverified draft may fill its whole chunk with NaNs.
        self._roll_back(running, running.start if running.draft_states else len(cache.tokens))
        # The rolling snapshot stays too, as the later one may lie past the end of the reply.
        self._rolling_hashes.discard(running.rolling_hash)
        for snapshot in [pending for pending in self._pending if pending.running is running]:
            self._pending.remove(snapshot)
            self._cache(snapshot, rolls=False)
        self.pool.free(running.blocks)
        self._num_running_blocks -= len(running.groups)

    def _request_fork_snapshot(self, cache: SequenceCache, fork: int) -> bool:
        """Makes a chunk that is already in this step write a snapshot at `fork`, if one passes
        through it. Returns whether one will be written.

        Requests that arrive together then compute their common prefix only once.
        """
        index = fork // self._block_size - 1
        for other in self._passing_edges:
            passes_fork = other.start < fork <= other.end
            if passes_fork and other.cache.block_hashes[index : index + 1] == [
                cache.block_hashes[index]
            ]:
                other.lasting_edges.add(fork)
                if any(s.running is other and s.num_tokens == fork for s in self._pending):
                    return True
                if self._take_snapshot(other, fork):
                    return True
        return False

    def _take_snapshot(self, running: _Running, num_tokens: int) -> bool:
        """Adds a snapshot to this step. Returns False if it exists or no block can be spared."""
        cache = running.cache
        if num_tokens > cache.max_shared_tokens:
            return False
        if num_tokens <= len(cache.tokens):
            block_hash = self._block_hash(cache, num_tokens)
            if blocks := self._find(running.groups, block_hash):
                if num_tokens in running.lasting_edges:
                    self._rolling_hashes.discard(block_hash)
                self.pool.touch(blocks)  # which makes it the most recently used
                self.pool.free(blocks)
                return False
        if self._num_spare_states(running) < 1:
            return False
        snapshot = _Snapshot(running, num_tokens, self._allocate(running.groups))
        self._write(running, num_tokens, snapshot.blocks)
        self._pending.append(snapshot)
        return True

    def _cache(self, snapshot: _Snapshot, rolls: bool) -> None:
        running = snapshot.running
        block_hash = self._block_hash(running.cache, snapshot.num_tokens)
        if not rolls:
            self._rolling_hashes.discard(block_hash)
        elif not self._find(running.groups, block_hash):
            running.rolling_hash = block_hash
            self._rolling_hashes.add(block_hash)
        for group, block in zip(running.groups, snapshot.blocks, strict=True):
            self.pool.cache(block, group, block_hash)
        self.pool.free(snapshot.blocks)

    def _drop_rolling(self, running: _Running) -> None:
        """Otherwise one long reply would push every other snapshot out of the pool."""
        if running.rolling_hash in self._rolling_hashes:
            self._rolling_hashes.remove(running.rolling_hash)
            self.pool.uncache(self._find(running.groups, running.rolling_hash))

    def _roll_back(self, running: _Running, num_tokens: int) -> None:
        """Frees the draft's states, and the pending snapshots of more than `num_tokens`."""
        for blocks in running.draft_states:
            self.pool.free(blocks)
        running.draft_states = []
        for snapshot in list(self._pending):
            if snapshot.running is running and snapshot.num_tokens > num_tokens:
                self._pending.remove(snapshot)
                self.pool.free(snapshot.blocks)

    def _block_hash(self, cache: SequenceCache, num_tokens: int) -> bytes:
        index = num_tokens // self._block_size - 1
        if index >= len(cache.block_hashes):
            cache.hash_full_blocks(self._block_size)
        return cache.block_hashes[index]

    def _find(self, groups: tuple[int, ...], block_hash: bytes) -> list[int]:
        """The blocks of a cached snapshot. It is empty unless every group has one."""
        blocks = [self.pool.find(group, block_hash) for group in groups]
        return [] if NULL_BLOCK in blocks else blocks

    def _num_spare_states(self, running: _Running) -> int:
        return (self.pool.num_free - RESERVED_BLOCKS) // len(running.groups)

    def _allocate(self, groups: tuple[int, ...]) -> list[int]:
        return [self.pool.allocate() for _ in groups]

    def _write(self, running: _Running, num_tokens: int, blocks: list[int]) -> None:
        for group, block in zip(running.groups, blocks, strict=True):
            self._updates.state_writes += running.cache.slot, group, num_tokens, block
