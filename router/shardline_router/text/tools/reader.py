"""Primitives for parsing text that is still arriving."""

import re
from collections.abc import Callable, Generator
from typing import Any, TypeAlias, TypeVar

from pydantic_core import from_json

from shardline_router.text.stops import overlap_start
from shardline_router.text.tools.marks import HOLE

T = TypeVar("T")
Parser: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

_AFTER_SCALAR = re.compile(r"[\s,:\]}<]")
# Outside its strings, JSON has none of these, even with Python's constants.
_NOT_JSON = re.compile(r'[^\s\d{}\[\]",:.+\-EFNTaeflnorstu]')
_TAG_START = re.compile("<")
_SPACE, _ID = re.compile(r"\s*"), re.compile(r"[\w-]*", re.ASCII)
_NAME = re.compile(r"[\w.-]*", re.ASCII)


def parse_json(text: str, default: Any = None) -> Any:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        return default


class TextReader:
    """The owner appends to `unread`, sets `ended` after the last text, and resumes the parser.

    The reading methods are generators that yield when they need more text. A parser calls them
    with `yield from`, and so reads as if it had the whole text.
    """

    def __init__(self, whole: str | None = None) -> None:
        self.unread, self.ended = whole or "", whole is not None
        self.cut_short = False  # whether a limit ended the text, and not the model
        self._read: list[str] | None = None

    def remember(self) -> None:
        """Starts to keep what is consumed, for `rewind`."""
        self._read = []

    def forget(self) -> None:
        self._read = None

    def rewind(self) -> None:
        """Goes back to the last `remember`."""
        self.unread, self._read = "".join(self._read or ()) + self.unread, None

    def advance(self, count: int) -> str:
        text, self.unread = self.unread[:count], self.unread[count:]
        if self._read is not None:
            self._read.append(text)
        return text

    def until(self, sink: Sink, *delimiters: str) -> Parser[str | None]:
        """Sends text to `sink` up to the first delimiter, then consumes and returns that delimiter.

        Returns None if the text ends first.
        """
        while True:
            text = self.unread
            at, found = min(
                ((at, mark) for mark in delimiters if (at := text.find(mark)) >= 0),
                default=(len(text), None),
            )
            if not (found or self.ended):
                at = min([overlap_start(text, mark) for mark in delimiters], default=at)
            sink(self.advance(at))
            if found or self.ended:
                return found and self.advance(len(found))
            yield

    def collect(self, *delimiters: str) -> Parser[tuple[str, str | None]]:
        """Like `until`, but returns the text as well as the delimiter."""
        parts: list[str] = []
        delimiter = yield from self.until(parts.append, *delimiters)
        return "".join(parts), delimiter

    def next_character(self) -> Parser[str]:
        """The next one that is not white space, without consuming it. It is empty at the end."""
        at = yield from self._run(_SPACE, 0)
        return self.unread[at : at + 1]

    def peek(self, mark: str) -> Parser[bool]:
        """Whether the mark is next. White space is ignored, before it and in it."""
        return (yield from self._match(mark)) is not None

    def take(self, mark: str) -> Parser[bool]:
        """Consumes the mark if it is next, without any white space at its end."""
        if (end := (yield from self._match(mark))) is not None:
            self.advance(end)
        return end is not None

    def take_exactly(self, text: str) -> Parser[bool]:
        while len(self.unread) < len(text) and text.startswith(self.unread) and not self.ended:
            yield
        if found := self.unread.startswith(text):
            self.advance(len(text))
        return found

    def word(self, pattern: re.Pattern[str] = _NAME) -> Parser[str]:
        """Skips white space, and reads a run of characters: by default, those of a tool's name."""
        self.advance((yield from self._run(_SPACE, 0)))
        return self.advance((yield from self._run(pattern, 0)))

    def json_text(self, sink: Sink, ending: re.Pattern[str] = _TAG_START) -> Parser[None]:
        """Passes one JSON value on as it comes. Only its brackets and strings are checked."""
        self.advance((yield from self._run(_SPACE, 0)))
        depth, quoted, escaped = 0, False, False
        while True:
            for at, character in enumerate(self.unread):
                if quoted:
                    quoted = escaped or character != '"'
                    escaped = not escaped and character == "\\"
                elif ending.match(character) or (not depth and _AFTER_SCALAR.match(character)):
                    sink(self.advance(at))
                    return
                else:
                    quoted = character == '"'
                    depth += (character in "{[") - (character in "}]")
                if not (depth or quoted) and character in '"}]':
                    sink(self.advance(at + 1))
                    return
            sink(self.advance(len(self.unread)))
            if self.ended:
                return
            yield

    def json_source(self) -> Parser[str]:
        """Reads what may be JSON. It gives up early, or each false start would read to the end."""
        parts: list[str] = []
        yield from self.json_text(parts.append, _NOT_JSON)
        return "".join(parts)

    def _match(self, mark: str) -> Parser[int | None]:
        """Where the mark ends in `unread`, if it is next."""
        at = 0
        for wanted in "".join(mark.split()):
            at = yield from self._run(_SPACE, at)
            if wanted == HOLE:
                at = yield from self._run(_ID, at)
            elif self.unread[at : at + 1] == wanted:
                at += 1
            else:
                return None
        return at

    def _run(self, pattern: re.Pattern[str], at: int) -> Parser[int]:
        """Waits for the end of a run of the pattern's characters, and returns where it is."""
        while True:
            run = pattern.match(self.unread, at)
            assert run  # The patterns match the empty text too.
            if (at := run.end()) < len(self.unread) or self.ended:
                return at
            yield
