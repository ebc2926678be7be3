"""The JSON of a stream's chunks."""

from collections.abc import Callable
from typing import Any

from pydantic_core import to_json

from shardline_router.core.request import Event

_HOLE = "\0"


class Chunks:
    """Most of a choice's chunks differ only in their text, so the rest is rendered once."""

    def __init__(self, render: Callable[[Event], dict[str, Any]], detailed: bool) -> None:
        """`detailed` is whether a chunk tells more of its token than the text."""
        self._render, self._detailed = render, detailed
        self._started: set[int] = set()
        self._around: dict[int, list[bytes]] = {}

    def encode_all(self, events: list[Event]) -> list[bytes]:
        return [self.encode(event) for event in events]

    def encode(self, event: Event) -> bytes:
        choice = event.choice
        # The first may echo the prompt.
        first = choice not in self._started
        if first or self._detailed or event.finish or event.reasoning or event.calls:
            self._started.add(choice)
            return to_json(self._render(event))
        if choice not in self._around:
            blank = to_json(self._render(Event(choice, _HOLE, None, 0, (), None)))
            self._around[choice] = blank.rsplit(to_json(_HOLE), 1)
        return to_json(event.text).join(self._around[choice])
