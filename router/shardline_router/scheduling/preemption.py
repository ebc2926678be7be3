"""Chooses who gives way when slots or blocks run out."""

from collections import abc

from shardline_router.kv_cache.manager import KVCacheManager
from shardline_router.scheduling.lanes import Lane
from shardline_router.scheduling.sequence import Sequence


class Holdings:
    """Compares lanes by their part of the slots or of the KV cache, whichever is greater, divided
    by their weights. A victim is the youngest sequence of the least urgent lane, or among several,
    of the one that is then left with the most."""

    def __init__(self, kv_cache: KVCacheManager, num_slots: int) -> None:
        config = kv_cache.config
        self._num_slots = num_slots
        self._num_tokens = kv_cache.pool.size * config.block_size / max(1, len(config.base_groups))

    def victim_for_growth(self, lanes: list[Lane], oldest: Sequence) -> Lane:
        """For a running sequence that needs a block. The oldest is spared, so that it advances."""
        holders = [lane for lane in lanes if lane.running]
        return self._greatest([h for h in holders if h.running[-1] is not oldest] or holders)

    def victim_for_admission(
        self, sequence: Sequence, lane: Lane, later: list[Lane]
    ) -> Lane | None:
        """For a waiting sequence. Only the lanes after its own have no chunk in the step yet."""
        if less_urgent := [o for o in later if o.running and o.priority > lane.priority]:
            return self._greatest(less_urgent)
        if sequence.is_suspect or not (peers := [o for o in later if len(o.running) > 1]):
            return None
        victim = self._greatest(peers)
        # What the lane holds counts twice. Lanes with similar holdings even out as their sequences
        # end, where preempting would only go back and forth.
        wanted = self._held(lane, [*lane.running, *lane.running, sequence])
        return victim if self._held(victim, victim.running) >= wanted else None

    def may_pass(self, sequence: Sequence, lane: Lane, blocked: Lane) -> bool:
        """Whether a sequence may take room that an earlier lane is waiting for. The less the
        blocked lane holds the fewer pass it, so it gets its room in the end."""
        wanted = self._held(lane, [*lane.running, sequence])
        return lane.priority == blocked.priority and wanted < self._held(blocked, blocked.running)

    def _greatest(self, lanes: abc.Sequence[Lane]) -> Lane:
        if len(lanes) == 1:
            return lanes[0]
        return max(lanes, key=lambda lane: (lane.priority, self._held(lane, lane.running[:-1])))

    def _held(self, lane: Lane, sequences: list[Sequence]) -> float:
        num_tokens = sum([len(sequence.tokens) for sequence in sequences])
        part = max(len(sequences) / self._num_slots, num_tokens / self._num_tokens)
        return part / lane.tenant.weight


def promised_tokens(lane: Lane, lanes: list[Lane]) -> int:
    """What other lanes' prompts have yet to compute. They keep the room that they were admitted
    to, unless this lane is more urgent."""
    return sum(
        sequence.num_tokens - sequence.num_computed_tokens - 1
        for other in lanes
        if other is not lane and other.priority <= lane.priority
        for sequence in other.running
    )
