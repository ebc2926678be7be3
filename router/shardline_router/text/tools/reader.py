"""Primitives for parsing text that is still arriving."""

import re
from collections.abc import Callable, Generator
from typing import Any, TypeAlias, TypeVar

from pydantic_core import from_json

from shardline_router.text.stops import overlap_start

T = TypeVar("T")
Parser: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

_AFTER_SCALAR = re.compile(r"[\s,:\]}<]")


class TextReader:
    """The owner appends to `unread`, sets `ended` after the last text, and resumes the parser.

    The reading methods are generators that yield when they need more text. A parser calls them
    with `yield from`, and so reads as if it had the whole text.
    """

    def __init__(self) -> None:
        self.unread, self.ended = "", False
        self._read: list[str] = []

    def recent(self) -> str:
        """Returns what was consumed since the last call, so that a failed parse can pass it on."""
        text, self._read = "".join(self._read), []
        return text

    def until(self, sink: Sink, *delimiters: str) -> Parser[str | None]:
        """Sends text to `sink` up to the first delimiter, then consumes and returns that delimiter.

        Returns None if the text ends first.
        """
        while True:
            if found := [
                (at, delimiter)
                for delimiter in delimiters
                if (at := self.unread.find(delimiter)) >= 0
            ]:
                at, delimiter = min(found)
                sink(self._advance(at))
                return self._advance(len(delimiter))
            maybe = (
                []
                if self.ended
                else [overlap_start(self.unread, delimiter) for delimiter in delimiters]
            )
            sink(self._advance(min(maybe, default=len(self.unread))))
            if self.ended:
                return None
            yield

    def collect(self, *delimiters: str) -> Parser[tuple[str, str | None]]:
        """Like `until`, but returns the text as well as the delimiter."""
        parts: list[str] = []
        delimiter = yield from self.until(parts.append, *delimiters)
        return "".join(parts), delimiter

    def peek(self, delimiter: str) -> Parser[bool]:
        """Whether the delimiter is next, after any white space."""
        while not (text := self.unread.lstrip()).startswith(delimiter):
            if self.ended or not delimiter.startswith(text):
                return False
            yield
        return True

    def take(self, delimiter: str) -> Parser[bool]:
        """Consumes the delimiter if it is next, and returns whether it was."""
        if found := (yield from self.peek(delimiter)):
            self._advance(self.unread.index(delimiter) + len(delimiter))
        return found

    def json_text(self, sink: Sink) -> Parser[None]:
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

    def json(self) -> Parser[Any]:
        """Reads and parses one JSON value. Returns None if it is not valid."""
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
