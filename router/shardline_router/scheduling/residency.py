"""Lays adapters out in the shards' adapter pool, which is one flat array on the device."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol


class SizedAdapter(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def num_values(self) -> int: ...


class Placement(NamedTuple):
    adapter_index: int  # by which sequences refer to it
    start: int
    end: int


class AdapterResidency:
    """An adapter never moves between `acquire` and `release`. An idle one stays in the pool until
    its space is needed, and the least recently used is evicted first."""

    def __init__(self, capacity: int = 0, max_adapters: int = 0) -> None:
        self.placements: dict[str, Placement] = {}  # by id, least recently used first
        self.num_swaps = 0
        self._capacity, self._max_adapters = capacity, max_adapters
        self._ref_counts: Counter[str] = Counter()

    def acquire(self, adapters: Sequence[SizedAdapter]) -> list[str] | None:
        """Returns the ids to copy to the device, or None if those in use leave too little space."""
        if not adapters:
            return []
        current = self.placements
        in_use = {id: placement for id, placement in current.items() if self._ref_counts[id]}
        # Wanted adapters that are idle may fragment the pool. The second try moves them too.
        placements = self._place(dict(current), adapters) or self._place(in_use, adapters)
        if placements is None:
            return None
        ids = [adapter.id for adapter in adapters]
        moved = [id for id in ids if placements[id] != current.get(id)]
        self.placements = placements
        self.num_swaps += len(moved)
        self._ref_counts.update(ids)
        return moved

    def release(self, adapters: Iterable[SizedAdapter]) -> None:
        for adapter in adapters:
            self._ref_counts[adapter.id] -= 1
            self.placements[adapter.id] = self.placements.pop(adapter.id)

    def forget(self, id: str) -> None:
        """Frees the space of an adapter that has been unloaded."""
        self.placements.pop(id, None)
        del self._ref_counts[id]

    def _place(
        self, placements: dict[str, Placement], wanted: Sequence[SizedAdapter]
    ) -> dict[str, Placement] | None:
        """Adds the wanted adapters to `placements`, and evicts idle ones as needed."""
        ids = {adapter.id for adapter in wanted}
        idle = [id for id in reversed(placements) if not self._ref_counts[id] and id not in ids]
        for adapter in wanted:
            while adapter.id not in placements:
                if placement := self._first_fit(placements, adapter.num_values):
                    placements[adapter.id] = placement
                elif idle:
                    del placements[idle.pop()]
                else:
                    return None
        return placements

    def _first_fit(self, placements: dict[str, Placement], size: int) -> Placement | None:
        if len(placements) == self._max_adapters:
            return None
        taken = {placement.adapter_index for placement in placements.values()}
        index, start = min(set(range(self._max_adapters)) - taken), 0
        for placement in sorted(placements.values(), key=lambda placement: placement.start):
            if placement.start - start >= size:
                break
            start = placement.end
        return Placement(index, start, start + size) if start + size <= self._capacity else None
