"""Reads text that arrives in pieces. Each method is a generator, which yields to wait for more."""

import re
from collections.abc import Callable, Generator
from typing import Any, TypeAlias, TypeVar

from pydantic_core import from_json

from shardline_router.text.stops import overlap_start

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

_AFTER_SCALAR = re.compile(r"[\s,:\]}<]")


class Reader:
    def __init__(self) -> None:
        self.unread, self.ended = "", False
        self._read: list[str] = []

    def recent(self) -> str:
        """What was read since the last time that this was asked."""
        text, self._read = "".join(self._read), []
        return text

    def until(self, sink: Sink, *marks: str) -> Reading[str | None]:
        """Passes text on up to the first mark, which it reads and gives; None at the end."""
        while True:
            if found := [(at, mark) for mark in marks if (at := self.unread.find(mark)) >= 0]:
                at, mark = min(found)
                sink(self._advance(at))
                return self._advance(len(mark))
            maybe = [] if self.ended else [overlap_start(self.unread, mark) for mark in marks]
            sink(self._advance(min(maybe, default=len(self.unread))))
            if self.ended:
                return None
            yield

    def collect(self, *marks: str) -> Reading[tuple[str, str | None]]:
        parts: list[str] = []
        mark = yield from self.until(parts.append, *marks)
        return "".join(parts), mark

    def sees(self, mark: str) -> Reading[bool]:
        """Whether the mark is next, after any white space."""
        while not (text := self.unread.lstrip()).startswith(mark):
            if self.ended or not mark.startswith(text):
                return False
            yield
        return True

    def take(self, mark: str) -> Reading[bool]:
        if found := (yield from self.sees(mark)):
            self._advance(self.unread.index(mark) + len(mark))
        return found

    def json_text(self, sink: Sink) -> Reading[None]:
        """Passes one JSON value on as it comes. Only its brackets and strings are checked."""
        while not self.unread.strip() and not self.ended:
            yield
        self._advance(len(self.unread) - len(self.unread.lstrip()))
        depth, quoted, escaped = 0, False, False
        while True:
            for at, character in enumerate(self.unread):
                if quoted:
                    quoted = escaped or character != '"'
                    escaped = not escaped and character == "\\"
                elif character == "<" or (not depth and _AFTER_SCALAR.match(character)):
                    sink(self._advance(at))
                    return
                else:
                    quoted = character == '"'
                    depth += (character in "{[") - (character in "}]")
                if not (depth or quoted) and character in '"}]':
                    sink(self._advance(at + 1))
                    return
            sink(self._advance(len(self.unread)))
            if self.ended:
                return
            yield

    def json(self) -> Reading[Any]:
        """None if it is not valid."""
        parts: list[str] = []
        yield from self.json_text(parts.append)
        try:
            return from_json("".join(parts), allow_inf_nan=False)
        except ValueError:
            return None

    def _advance(self, count: int) -> str:
        text, self.unread = self.unread[:count], self.unread[count:]
        self._read.append(text)
        return text
