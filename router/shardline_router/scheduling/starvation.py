"""Lets less urgent work progress under a steady stream of more urgent work."""

from collections import abc
from typing import NamedTuple

# Work that has been overtaken gets a turn once this many times the turn's tokens have overtaken it.
_OVERTAKING_FACTOR = 8


class LaneKey(NamedTuple):
    """Names one tenant's work of one priority."""

    priority: int
    tenant: str


class StarvedLanes:
    """The lanes that more urgent ones keep from progressing, the longest starved first."""

    def __init__(self) -> None:
        self._lanes: list[LaneKey] = []
        self._num_overtaking_tokens = 0

    @property
    def first(self) -> LaneKey | None:
        return self._lanes[0] if self._lanes else None

    def end_step(self, stalled: abc.Iterable[LaneKey], served: abc.Mapping[LaneKey, int]) -> None:
        """`stalled` lanes had work and did not progress. `served` has each lane's tokens."""
        most_urgent = min((key.priority for key in served if served[key]), default=None)
        if most_urgent is None:
            return
        # A lane keeps its place while a less urgent one has its turn.
        queued = set(self._lanes)
        starved = dict.fromkeys(k for k in stalled if k.priority > most_urgent or k in queued)
        self._lanes = [*dict.fromkeys(key for key in self._lanes if key in starved) | starved]
        if first := self.first:
            overtaking = [count for key, count in served.items() if key.priority < first.priority]
            self._num_overtaking_tokens += sum(overtaking)
        else:
            self._num_overtaking_tokens = 0

    def take_turn(self, num_tokens: int) -> bool:
        """Whether the first lane is due a turn of this size. If so, it goes to the back."""
        if self._num_overtaking_tokens < _OVERTAKING_FACTOR * num_tokens:
            return False
        self._num_overtaking_tokens = 0
        del self._lanes[0]
        return True
