"""The order of a step: by priority, then by tenants' fair shares, and then oldest first."""

from collections import abc, defaultdict
from dataclasses import dataclass

from shardline_router.core.tenants import DEFAULT_TENANT, Tenant
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.starvation import LaneKey, StarvedLanes
from shardline_router.scheduling.step import Chunk
from shardline_router.scheduling.token_counters import TokenCounters

# A starved lane's oldest sequence is promoted to this priority, which is more urgent than any
# request's, until it has generated this many tokens. Only one sequence is promoted at a time.
PROMOTED, _PROMOTED_TOKENS = -(2**31) - 1, 256


@dataclass(slots=True, eq=False)
class Lane:
    """One tenant's sequences of one priority, oldest first, while a step is being scheduled."""

    priority: int
    tenant: Tenant
    running: list[Sequence]
    waiting: abc.MutableSequence[Sequence]  # at the step's start
    may_admit: bool = True  # False once it has lost a sequence to a preemption
    is_blocked: bool = False  # its next sequence found no slot, blocks or room for its adapters
    # How its turn went.
    num_tokens: int = 0
    has_outputs: bool = False
    has_first_token: bool = False
    wants_more: bool = False

    @property
    def key(self) -> LaneKey:
        return LaneKey(self.priority, self.tenant.name)

    def record_turn(self, chunks: list[Chunk], has_waiting: bool) -> None:
        """`has_waiting` is whether it has sequences that could not be admitted."""
        self.num_tokens = sum([chunk.end - chunk.start for chunk in chunks])
        sampled = [chunk for chunk in chunks if chunk.num_outputs]
        self.has_outputs = bool(sampled)
        self.has_first_token = any(chunk.end == chunk.sequence.prompt_length for chunk in sampled)
        served = {chunk.sequence for chunk in sampled if chunk.sequence.num_output_placeholders}
        self.wants_more = has_waiting or any(s not in served and s.has_work for s in self.running)


class LaneOrder:
    """Sorts a scheduler's sequences into lanes for each step, and keeps account of their turns."""

    def __init__(self) -> None:
        self._has_tenants = False
        self._counters: dict[int, TokenCounters] = {}  # by priority
        self._starved = StarvedLanes()
        self.promoted: Sequence | None = None
        self.usual_priority = self.promoted_length = 0  # the promotion ends at that length

    def note(self, sequence: Sequence) -> None:
        """Call it for each sequence that is added."""
        self._has_tenants |= sequence.tenant != DEFAULT_TENANT

    def lanes(self, running: list[Sequence], waiting: abc.MutableSequence[Sequence]) -> list[Lane]:
        """Both lists are ordered by priority, and then oldest first."""
        if not self._has_tenants:
            priorities = {
                part[at].priority for part in (running, waiting) if part for at in (0, -1)
            }
            if len(priorities) == 1:
                return [Lane(priorities.pop(), DEFAULT_TENANT, running[:], waiting)]
        lanes: dict[tuple[int, str], Lane] = {}
        for sequence in (*running, *waiting):
            key = sequence.priority, sequence.tenant.name
            if not (lane := lanes.get(key)):
                lane = lanes[key] = Lane(sequence.priority, sequence.tenant, [], [])
            lane.tenant = sequence.tenant  # The youngest has the latest weight.
            (lane.waiting if sequence.slot is None else lane.running).append(sequence)
        old = self._counters
        counters = self._counters = {key[0]: old.get(key[0]) or TokenCounters() for key in lanes}
        # The scheduler clears the way for a suspect that heads the queue.
        suspect = waiting[0] if waiting and waiting[0].is_suspect else None
        return sorted(
            lanes.values(),
            key=lambda lane: (
                lane.priority,
                not (lane.waiting and lane.waiting[0] is suspect),
                counters[lane.priority].count(lane.tenant),
            ),
        )

    def charge(self, priority: int, tenant: Tenant, num_tokens: int) -> None:
        if counters := self._counters.get(priority):
            counters.charge(tenant, num_tokens)

    def end_step(self, lanes: list[Lane]) -> Sequence | None:
        """Takes note of the lanes' turns. Returns a sequence to promote, if one is due."""
        wanting: defaultdict[int, list[Tenant]] = defaultdict(list)
        for lane in lanes:
            self.charge(lane.priority, lane.tenant, lane.num_tokens)
            wanting[lane.priority] += [lane.tenant] * lane.wants_more
        for priority, counters in self._counters.items():
            counters.end_step(wanting[priority])
        if self.promoted:
            return None
        stalled = {lane.key: lane for lane in lanes if lane.wants_more and not lane.has_outputs}
        self._starved.end_step(stalled, {lane.key: lane.num_tokens for lane in lanes})
        if self._starved.first not in stalled:
            return None
        starved = stalled[self._starved.first]
        able = (s for s in (*starved.running, *starved.waiting) if s.has_work)
        if sequence := next(able, None):
            uncomputed = sequence.num_tokens - sequence.num_computed_tokens
            if self._starved.take_turn(uncomputed + _PROMOTED_TOKENS):
                self.promoted, self.usual_priority = sequence, sequence.priority
                self.promoted_length = len(sequence.tokens) + _PROMOTED_TOKENS
        return self.promoted
