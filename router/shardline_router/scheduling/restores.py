"""Decides which blocks leave for the shards' tiers, and which come back for waiting sequences."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain, count
from math import inf
from typing import NamedTuple

from shardline_router.kv_cache.offload import Blocks, Key, OffloadingCacheManager, Prefix
from shardline_router.scheduling.estimates import RestoreCost
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.step import ScheduledStep, Transfers

HOST, DISK = 1, 2  # as in offload.proto's FoundBlocks
_MIN_BLOCKS = 2  # fewer are computed in about the time that it takes to ask for them
# A sequence asks again if it loses blocks while it waits, but only so often before it is admitted.
_MAX_ATTEMPTS = 3
_MAX_PENDING = 16  # each takes one of a shard's threads


class Tiers(NamedTuple):
    """What every shard of the replica has."""

    has_host: bool
    block_bytes: list[int]  # by cache group, on the shard where a block is largest


@dataclass(slots=True, eq=False)
class Restore:
    """One attempt to lengthen a waiting sequence's prefix hit."""

    id: int
    sequence: Sequence
    attempt: int
    wanted: list[Key]  # what the shards are asked for
    num_hit_tokens: int  # on the device: at the start, and once it has ended, at the end
    held: Blocks
    num_promised_blocks: int  # that its admission will take besides those
    saving: set[Key]  # wanted blocks whose saves the shards may not have seen when they are asked
    filling: Blocks = field(default_factory=dict)  # those of `held` that the shards write
    num_from_disk: int = 0
    seconds: float = 0  # that its transfer should take
    cancel: Callable[[], object] = lambda: None  # makes `start`'s owner stop waiting for the shards


class Restorer:
    """Serves `Scheduler.awaits_restore`, and gives the transfers that the shards must be sent.

    It passes each new restore to `start`, whose owner asks the shards for `wanted`, and calls
    `plan` with the answer. If that starts a transfer, the owner calls `finish` with its result.
    Neither may be called after `cancel`, or while a step is being scheduled.

    A restore starts only when its sequence could be admitted, and later sequences may use only the
    slots and blocks that this leaves. So it takes nothing that admission would not have taken, and
    its sequence keeps its place. Whoever would be preempted for its blocks gets them instead.
    """

    def __init__(self, scheduler: Scheduler, tiers: Tiers, start: Callable[[Restore], None]):
        assert isinstance(scheduler.kv_cache, OffloadingCacheManager)
        self._scheduler, self._cache, self._start = scheduler, scheduler.kv_cache, start
        scheduler.awaits_restore, self._cache.reclaim = self.awaits, self._reclaim
        self._tiers, self._cost = tiers, RestoreCost()
        self._block_size = self._cache.config.block_size
        self.totals: Counter[str] = Counter()
        self._ids = count(1)
        self._pending: dict[Sequence, Restore] = {}  # oldest first
        self._ended: dict[Sequence, Restore] = {}  # until their sequences are admitted
        self._arrivals: dict[Sequence, None] = {}  # new ones that have not been asked about
        self._is_crowded = False  # whether a sequence waits for room in this step
        self._unsent = Transfers()
        self.num_scheduled = self.num_applied = 0  # steps
        # The evictions that went with or before each step in flight, and then those sent since.
        self._sent_evictions: deque[list[Key]] = deque([[]])

    def begin_step(self) -> None:
        self._is_crowded = False

    def scheduled(self, step: ScheduledStep) -> None:
        for sequence in step.new_sequences:
            self.forget(sequence)
        step.transfers = self.take_transfers()
        self._sent_evictions.append([])
        self.num_scheduled += 1
        self._cache.set_step(self.num_scheduled)

    def applied(self, step: ScheduledStep, seconds: float) -> None:
        self._sent_evictions.popleft()
        self.num_applied += 1
        if step.prefill_tokens_left is not None:
            self._cost.observe_prefill(step.num_tokens, seconds)

    def take_transfers(self) -> Transfers | None:
        """They must be sent before any step that is scheduled later."""
        transfers, evicted = self._unsent, self._cache.evicted
        if not (evicted or transfers.saves or transfers.restores or transfers.cancels):
            return None
        self._unsent = Transfers()
        # The tiers keep the first longest, and the device evicts a prefix after its tail.
        transfers.saves |= reversed(evicted.items())
        self._sent_evictions[-1] += evicted
        evicted.clear()
        self.totals["saved_blocks"] += len(transfers.saves)
        return transfers

    def save_cached(self, max_bytes: int, with_rolling: bool = False) -> int:
        """Saves blocks that are still cached, once after each use, until it reaches `max_bytes`.
        Returns their size. Do not call it while a step is being scheduled."""
        blocks: Blocks = {}
        size = 0
        # A step without a result may yet fail, and have written wrong values.
        before_step = self.num_applied if self.num_applied < self.num_scheduled else inf
        for key, block in self._cache.unsaved(before_step, with_rolling):
            blocks[key] = block
            if (size := size + self._tiers.block_bytes[key[0]]) >= max_bytes:
                break
        self._cache.mark_saved(blocks)
        self._unsent.saves |= blocks
        return size

    def barrier(self) -> int:
        """Returns the id of a restore that ends when all saves so far are written."""
        self._unsent.restores[id := next(self._ids)] = {}
        return id

    def cancel_transfer(self, id: int) -> None:
        if self._unsent.restores.pop(id, None) is None:
            self._unsent.cancels.append(id)

    def arrived(self, sequence: Sequence) -> None:
        self._arrivals[sequence] = None

    def look_ahead(self) -> None:
        """Call it while no step can be scheduled. If the new sequences are next, it asks about them
        now, so that the next step can admit them."""
        arrivals, self._arrivals = self._arrivals, {}
        num_waiting = len(self._scheduler) - len(self._scheduler.running)
        if num_waiting <= len(arrivals.keys() | self._pending.keys() | self._ended.keys()):
            for sequence in arrivals:
                self.awaits(sequence)

    def forget(self, sequence: Sequence) -> None:
        """Call it when a sequence stops waiting."""
        self._arrivals.pop(sequence, None)
        if restore := self._pending.get(sequence):
            self._abort(restore)
        if restore := self._ended.pop(sequence, None):
            self._release(restore)

    def awaits(self, sequence: Sequence) -> bool:
        ended = self._ended.get(sequence)
        if sequence in self._pending or (self._is_crowded and not ended):
            return True
        num_free_slots = self._scheduler.num_slots - len(self._scheduler.running)
        if not num_free_slots:
            return False
        cache, hit = self._cache, self._prefix(sequence)
        needed = cache.num_blocks_needed(sequence.cache, sequence.num_tokens, hit.keys)
        if ahead := [r for r in self._pending.values() if r.sequence.priority <= sequence.priority]:
            promised = 0 if ended else sum(restore.num_promised_blocks for restore in ahead)
            has_slot = ended or num_free_slots > len(ahead)
            if not (has_slot and cache.has_room(sequence.cache, needed + promised)):
                self._is_crowded = True  # or later ones could keep this one waiting for ever
                return True
        while not cache.has_room(sequence.cache, needed):
            if not self._reclaim():
                return False
            needed = cache.num_blocks_needed(sequence.cache, sequence.num_tokens, hit.keys)

        end = min(sequence.first_logits_position, sequence.cache.max_shared_tokens)
        if not self._is_worth_asking(end - hit.num_tokens) or (
            ended and (hit.num_tokens >= ended.num_hit_tokens or ended.attempt == _MAX_ATTEMPTS)
        ):
            return False
        if len(self._pending) >= _MAX_PENDING:
            self._is_crowded = True
        elif not self._is_being_restored(sequence, min(hit.num_kv_tokens, end - self._block_size)):
            self._look_up(sequence, hit, end, ended.attempt + 1 if ended else 1)
        return True

    def plan(self, restore: Restore, found: bytes, rates: dict[int, float]) -> float | None:
        """Takes the tier of each wanted block, and the tiers' bytes per second. If it starts a
        transfer, it returns how many seconds to wait for that at most."""
        sequence, cache = restore.sequence, self._cache
        saving = restore.saving.union(self._recent_evictions())
        fastest = HOST if self._tiers.has_host else DISK
        tiers = {
            key: tier or fastest
            for key, tier in zip(restore.wanted, found, strict=True)
            if tier or key in saving
        }
        for slowest in sorted(set(tiers.values()), reverse=True):
            prefix = self._prefix(sequence, {key for key in tiers if tiers[key] <= slowest})
            missing, gain = cache.missing(prefix.keys), prefix.num_tokens - restore.num_hit_tokens
            if not (missing and self._is_worth_asking(gain)):
                break
            num_from_disk = sum(tiers[key] == DISK for key in missing)
            seconds = sum(self._tiers.block_bytes[key[0]] / rates[tiers[key]] for key in missing)
            if not self._cost.should_restore(gain, seconds, bool(num_from_disk)):
                continue
            self._release(restore)
            needed = cache.num_blocks_needed(sequence.cache, sequence.num_tokens, prefix.keys)
            if not cache.has_room(sequence.cache, needed):  # running sequences have grown
                self._end(restore, prefix.num_tokens)
                return None
            self._hold(restore, prefix)
            restore.filling = {key: restore.held[key] for key in missing}
            restore.num_from_disk, restore.seconds = num_from_disk, seconds
            self._unsent.restores[restore.id] = restore.filling
            return self._cost.patience(gain, sum(other.seconds for other in self._pending.values()))
        self._end(restore, restore.num_hit_tokens)
        return None

    def finish(self, restore: Restore, restored: bytes | None) -> None:
        """Takes a flag for each block that is being filled, or None if they took too long."""
        filling = restore.filling
        if restored is None:
            self.cancel_transfer(restore.id)
        else:
            flagged = zip(filling.items(), restored, strict=True)
            self._cache.cache_restored(dict(entry for entry, is_good in flagged if is_good))
        if restore.num_from_disk:
            self._cost.is_disk_stuck = restored is None
        self._release(restore)
        hit = self._prefix(restore.sequence)
        self._hold(restore, hit)
        gain = max(0, hit.num_tokens - restore.num_hit_tokens)
        from_disk = gain * restore.num_from_disk // len(filling)
        self.totals.update(
            host_restored_tokens=gain - from_disk,
            disk_restored_tokens=from_disk,
            failed_restores=int(restored is None or not all(restored)),
        )
        self._end(restore, hit.num_tokens)

    def _prefix(self, sequence: Sequence, offloaded: set[Key] | None = None) -> Prefix:
        max_tokens = sequence.first_logits_position
        return self._cache.longest_prefix(sequence.cache, max_tokens, offloaded or ())

    def _is_worth_asking(self, num_tokens: int) -> bool:
        return num_tokens >= _MIN_BLOCKS * self._block_size

    def _is_being_restored(self, sequence: Sequence, position: int) -> bool:
        """Whether another sequence's restore may bring the block at that position."""
        index = position // self._block_size
        block_hash = sequence.cache.block_hashes[index]
        return any(
            other.num_hit_tokens <= position < other.sequence.first_logits_position
            and other.sequence.cache.block_hashes[index : index + 1] == [block_hash]
            for other in self._pending.values()
        )

    def _look_up(self, sequence: Sequence, hit: Prefix, end: int, attempt: int) -> None:
        self.forget(sequence)
        wanted = self._cache.keys_between(sequence.cache, hit.num_tokens, end)
        saving = set(wanted).intersection(self._recent_evictions())
        restore = Restore(next(self._ids), sequence, attempt, wanted, hit.num_tokens, {}, 0, saving)
        self._hold(restore, hit)
        self._pending[sequence] = restore
        self._start(restore)

    def _recent_evictions(self) -> Iterable[Key]:
        """A lookup overtakes the steps, so it may miss these. A transfer comes after them."""
        return chain(self._cache.evicted, *self._sent_evictions)

    def _hold(self, restore: Restore, prefix: Prefix) -> None:
        sequence = restore.sequence
        restore.held = self._cache.hold(prefix.keys)
        restore.num_promised_blocks = self._cache.num_blocks_besides(
            sequence.cache, sequence.num_tokens, restore.held
        )

    def _release(self, restore: Restore) -> None:
        self._cache.release(restore.held)
        restore.held = {}

    def _end(self, restore: Restore, num_hit_tokens: int) -> None:
        """The sequence may ask again if its hit is shorter than this when its turn comes."""
        restore.num_hit_tokens, restore.wanted, restore.filling = num_hit_tokens, [], {}
        self._ended[restore.sequence] = self._pending.pop(restore.sequence)
        self._is_crowded = False

    def _abort(self, restore: Restore) -> None:
        restore.cancel()
        if restore.filling:
            self.cancel_transfer(restore.id)
        self._release(restore)
        self._end(restore, restore.sequence.num_tokens)

    def _reclaim(self) -> bool:
        """Releases one restore's blocks, if any holds some. Those that have ended lose least, as
        their blocks stay cached. Of the others, the least urgent goes."""
        if ended := [restore for restore in self._ended.values() if restore.held]:
            self._release(ended[-1])
        elif pending := [restore for restore in reversed(self._pending.values()) if restore.held]:
            self._abort(max(pending, key=lambda restore: restore.sequence.priority))
        else:
            return False
        return True
