"""The draft model's KV cache has a few lanes, each for one sequence. Losing one costs only time."""

from dataclasses import dataclass, field
from typing import Generic

from shardline_router.scheduling.estimates import AcceptanceRate, Cost
from shardline_router.scheduling.scheduler import Chunk, DraftInput, S, ScheduledStep


@dataclass(slots=True)
class _DraftSlot:
    number: int
    odds: AcceptanceRate
    read: int = 0  # confirmed tokens whose KV it holds


@dataclass
class DraftSlots(Generic[S]):
    count: int
    length: int  # of each, in tokens
    cost: Cost = field(default_factory=Cost)  # of one pass of the draft model
    _odds: AcceptanceRate = field(
        default_factory=lambda: AcceptanceRate(0.5, 2)
    )  # over all sequences
    _held: dict[S, _DraftSlot] = field(default_factory=dict)

    def chance(self, sequence: S) -> float:
        draft_slot = self._held.get(sequence)
        return (draft_slot.odds if draft_slot else self._odds).chance

    def unread(self, sequence: S) -> int:
        draft_slot = self._held.get(sequence)
        return len(sequence.tokens) - (draft_slot.read if draft_slot else 0)

    def read(self, plan: ScheduledStep[S], chunk: Chunk[S], most: int, keep: list[S]) -> int:
        """Plans to read up to `most` unread tokens, in a lane that is none of `keep`'s, and
        rather that of a sequence which no longer runs."""
        sequence = chunk.sequence
        if not (draft_slot := self._held.get(sequence)):
            number = len(self._held)
            if number == self.count:
                others = (own for own in self._held if own not in keep)
                number = self._held.pop(min(others, key=lambda own: own.slot is not None)).number
            draft_slot = self._held[sequence] = _DraftSlot(
                number, AcceptanceRate(self._odds.chance, 8)
            )
        start = min(
            draft_slot.read, len(sequence.tokens) - 1
        )  # after a preemption it may have read all
        draft_slot.read = min(len(sequence.tokens), start + most)
        plan.draft_inputs.append(DraftInput(chunk, draft_slot.number, start, draft_slot.read))
        return draft_slot.read - start

    def learn(self, sequence: S, drafted: int, accepted: int) -> None:
        draft_slot = self._held[sequence]
        draft_slot.read += min(accepted, drafted - 1)  # it never read its last guess
        for index in range(min(accepted + 1, drafted)):
            draft_slot.odds.learn(index < accepted)
            self._odds.learn(index < accepted)
