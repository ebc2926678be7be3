"""The draft model's KV cache has a few lanes, each for one sequence. Losing one costs only time."""

from dataclasses import dataclass, field
from typing import Generic

from shardline_router.scheduling.estimates import Cost, Odds
from shardline_router.scheduling.scheduler import Chunk, Plan, Reading, S


@dataclass(slots=True)
class _Lane:
    number: int
    odds: Odds
    read: int = 0  # confirmed tokens whose KV it holds


@dataclass
class Lanes(Generic[S]):
    count: int
    length: int  # of each, in tokens
    cost: Cost = field(default_factory=Cost)  # of one pass of the draft model
    _odds: Odds = field(default_factory=lambda: Odds(0.5, 2))  # over all sequences
    _held: dict[S, _Lane] = field(default_factory=dict)

    def chance(self, sequence: S) -> float:
        lane = self._held.get(sequence)
        return (lane.odds if lane else self._odds).chance

    def unread(self, sequence: S) -> int:
        lane = self._held.get(sequence)
        return len(sequence.tokens) - (lane.read if lane else 0)

    def read(self, plan: Plan[S], chunk: Chunk[S], most: int, keep: list[S]) -> int:
        """Plans to read up to `most` unread tokens, in a lane that is none of `keep`'s, and
        rather that of a sequence which no longer runs."""
        sequence = chunk.sequence
        if not (lane := self._held.get(sequence)):
            number = len(self._held)
            if number == self.count:
                others = (own for own in self._held if own not in keep)
                number = self._held.pop(min(others, key=lambda own: own.seat is not None)).number
            lane = self._held[sequence] = _Lane(number, Odds(self._odds.chance, 8))
        start = min(lane.read, len(sequence.tokens) - 1)  # after a preemption it may have read all
        lane.read = min(len(sequence.tokens), start + most)
        plan.readings.append(Reading(chunk, lane.number, start, lane.read))
        return lane.read - start

    def learn(self, sequence: S, drafted: int, accepted: int) -> None:
        lane = self._held[sequence]
        lane.read += min(accepted, drafted - 1)  # it never read its last guess
        for index in range(min(accepted + 1, drafted)):
            lane.odds.learn(index < accepted)
            self._odds.learn(index < accepted)
