"""Encodes a stream's chunks as JSON, with a fast path for those that carry only text."""

from collections.abc import Callable
from typing import Any

from pydantic_core import to_json

from shardline_router.core.reply import Event

_PLACEHOLDER = "\0"  # stands for the text while a choice's template is rendered


class ChunkEncoder:
    """Most of a choice's chunks differ only in their text, so the rest is rendered once."""

    def __init__(self, render: Callable[[Event], dict[str, Any]], detailed: bool) -> None:
        """`detailed` turns the fast path off, for chunks that have logprobs or scalings."""
        self._render, self._detailed = render, detailed
        self._started: set[int] = set()
        self._templates: dict[int, list[bytes]] = {}  # by choice: the JSON around the text

    def encode_all(self, events: list[Event]) -> list[bytes]:
        return [self.encode(event) for event in events]

    def encode(self, event: Event) -> bytes:
        choice = event.choice
        # A choice's first chunk may echo the prompt, so it cannot use the template.
        first = choice not in self._started
        if first or self._detailed or event.finish or event.parts:
            self._started.add(choice)
            return to_json(self._render(event))
        if choice not in self._templates:
            blank = to_json(self._render(Event(choice, _PLACEHOLDER, None, 0, (), None)))
            self._templates[choice] = blank.rsplit(to_json(_PLACEHOLDER), 1)
        return to_json(event.text).join(self._templates[choice])
