"""Which adapters are on the device, and where. Unused ones stay until their room is needed."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol


class Sized(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def room(self) -> int: ...


class Place(NamedTuple):
    adapter_index: int
    start: int
    end: int


class Residency:
    def __init__(self, room: int = 0, max_adapters: int = 0) -> None:
        self.places: dict[str, Place] = {}  # by id, least recently used first
        self.swaps = 0
        self._room, self._max_adapters = room, max_adapters
        self._users: Counter[str] = Counter()

    def acquire(self, adapters: Sequence[Sized]) -> list[str] | None:
        """Gives the ids to copy in, or None while those in use leave too little room."""
        if not adapters:
            return []
        busy = {id: place for id, place in self.places.items() if self._users[id]}
        # The idle ones that are wanted may be in each other's way; then they move too.
        places = self._arranged(dict(self.places), adapters) or self._arranged(busy, adapters)
        if places is None:
            return None
        moved = [a.id for a in adapters if places[a.id] != self.places.get(a.id)]
        self.places = places
        self.swaps += len(moved)
        self._users.update(adapter.id for adapter in adapters)
        return moved

    def release(self, adapters: Iterable[Sized]) -> None:
        for adapter in adapters:
            self._users[adapter.id] -= 1
            self.places[adapter.id] = self.places.pop(adapter.id)

    def forget(self, id: str) -> None:
        self.places.pop(id, None)
        del self._users[id]

    def _arranged(
        self, places: dict[str, Place], wanted: Sequence[Sized]
    ) -> dict[str, Place] | None:
        ids = {adapter.id for adapter in wanted}
        idle = [id for id in reversed(places) if not self._users[id] and id not in ids]
        for adapter in wanted:
            while adapter.id not in places:
                if place := self._gap(places, adapter.room):
                    places[adapter.id] = place
                elif idle:
                    del places[idle.pop()]
                else:
                    return None
        return places

    def _gap(self, places: dict[str, Place], room: int) -> Place | None:
        if len(places) == self._max_adapters:
            return None
        adapter_index, start = (
            min(
                set(range(self._max_adapters)) - {place.adapter_index for place in places.values()}
            ),
            0,
        )
        for place in sorted(places.values(), key=lambda place: place.start):
            if place.start - start >= room:
                break
            start = place.end
        return Place(adapter_index, start, start + room) if start + room <= self._room else None
