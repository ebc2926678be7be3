"""The format of nearly every model: free text, with reasoning and calls between marks."""

import abc
import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any, ClassVar

from shardline_router.core.request import Tool
from shardline_router.text.tools import marks
from shardline_router.text.tools.format import Call, Expected, Marks, ReasoningState, ToolFormat
from shardline_router.text.tools.mark_grammar import MarkGrammar, literal_pattern
from shardline_router.text.tools.parts import ReplyParts
from shardline_router.text.tools.reader import Parser, TextReader

# Llama 3 may write this before calls that otherwise have no opening mark.
_PYTHON_TAG = "<|python_tag|>"
# A reply that starts like this may be a call without marks.
_BARE_CALL = r'\s*\[?\s*\{\s*"(name|tool_name|type|id|arguments|parameters)"'


@dataclass(frozen=True)
class Shape(abc.ABC):
    """How one call is written, from its name to the end of its arguments."""

    kind: ClassVar[str]

    @property
    def stands_alone(self) -> bool:
        """Whether a call that opens a reply needs no marks. Small models often forget them."""
        return False

    @abc.abstractmethod
    def read(
        self, reader: TextReader, parts: ReplyParts, tools: Sequence[Tool], any_name: bool
    ) -> Parser[bool]:
        """Returns False, and leaves `parts` alone, if no call is next."""

    @abc.abstractmethod
    def write(self, name: str, arguments: Mapping[str, Any]) -> str: ...

    @abc.abstractmethod
    def grammar(self, builder: MarkGrammar, tool: Tool) -> str: ...


@dataclass(frozen=True)
class CallSyntax:
    """Two calls are written as `open`, a call, `between`, a call and `close`."""

    open: str
    between: str | None  # None if the model makes one call in a turn
    close: str
    shape: Shape

    def write(self, calls: Sequence[Call]) -> str:
        between = self.close + self.open if self.between is None else self.between
        text = between.join(self.shape.write(*call) for call in calls)
        return (self.open + text + self.close).replace(marks.HOLE, "0").strip()


def _as_taken(mark: str) -> str:
    """A pattern for what `TextReader.take` accepts as this mark."""
    return "".join(rf"\s*{literal_pattern(character)}" for character in "".join(mark.split()))


class MarkedFormat(ToolFormat):
    def __init__(
        self, name: str, syntax: CallSyntax, reasoning: Marks | None, answer: Marks | None = None
    ) -> None:
        """`answer` has the marks that some models put around their text."""
        self.name, self.syntax, self.reasoning, self._answer = name, syntax, reasoning, answer
        self.wraps_answer = answer is not None
        self._bare = not marks.head(syntax.open)
        self._open = _PYTHON_TAG if self._bare else syntax.open.lstrip()
        self._trigger = marks.head(self._open)
        # For each text that starts calls, the rest of the opening mark. Models sometimes leave out
        # the outer tags, as in `<function=` without `<tool_call>`.
        self._openings = {self._trigger: self._open.removeprefix(self._trigger)}
        if (at := self._open.rfind("<")) >= len(self._trigger) and marks.HOLE not in self._open:
            self._openings.setdefault(
                inner := marks.head(self._open[at:]), self._open[at + len(inner) :]
            )
        # A model may leave out any of these.
        self._closings = re.findall(r"<[^<>]*>|[^<\s]+", syntax.close)
        own = [self._open, syntax.between, syntax.close, *astuple(syntax.shape)]
        self.call_marks = " ".join(mark for mark in own if isinstance(mark, str))
        self.reasoning_marks = " ".join([*(reasoning or ()), *(answer or ())])

    def reasoning_state(self, prompt: str) -> ReasoningState:
        end = prompt[-256:].rstrip()
        if not self.reasoning or end.endswith(self.reasoning.close.strip()):
            return ReasoningState.NONE
        begun = end.endswith(self.reasoning.open.strip())
        return ReasoningState.BEGUN if begun else ReasoningState.POSSIBLE

    def read(self, reader: TextReader, parts: ReplyParts, expected: Expected) -> Parser[None]:
        if self.reasoning and expected.reasoning is not ReasoningState.NONE:
            yield from _read_reasoning(reader, parts, self.reasoning, expected)
        if self.syntax.shape.stands_alone and expected.tools:
            # Only a known tool's name tells a call from an answer that is JSON.
            yield from self._read_calls(reader, parts, expected.tools, "", any_name=False)
        triggers = [self._trigger] if expected.enforced else list(self._openings)
        dropped = [mark.strip() for mark in self._answer or ()]
        wanted = triggers * bool(expected.tools) + dropped
        while found := (yield from reader.until(parts.text, *wanted)):
            if found in dropped:
                continue
            any_name = found == self._trigger and not self._bare
            rest = self._openings[found]
            called = yield from self._read_calls(reader, parts, expected.tools, rest, any_name)
            if not called and found != _PYTHON_TAG:
                parts.text(found)

    def _read_calls(
        self,
        reader: TextReader,
        parts: ReplyParts,
        tools: Sequence[Tool],
        mark: str,
        any_name: bool,
    ) -> Parser[bool]:
        """Reads calls and their closing marks. It consumes nothing if no call follows `mark`."""
        syntax, called = self.syntax, False
        next_mark: str | None = mark
        while next_mark is not None:
            reader.remember()
            if not (
                (yield from reader.take(next_mark))
                and (yield from syntax.shape.read(reader, parts, tools, any_name))
            ):
                reader.rewind()
                break
            reader.forget()
            called, next_mark = True, syntax.between
        if called:
            for closing in self._closings:
                yield from reader.take(closing)
            parts.mark()
        return called

    def write(self, calls: Sequence[Call]) -> str:
        return self.syntax.write(calls)

    def reasoning_grammar(self, builder: MarkGrammar, reasoning: ReasoningState) -> str:
        if not self.reasoning or reasoning is ReasoningState.NONE:
            return ""
        rest = builder.through(self.reasoning.close.strip()) + r" /\n{1,3}/?"
        if reasoning is ReasoningState.BEGUN:
            return rest
        return f"({builder.text(self.reasoning.open.rstrip())} {rest})?"

    def answer_grammar(self, builder: MarkGrammar, reasoning: ReasoningState, answer: str) -> str:
        if not self._answer:
            return answer
        before, after = (f"({builder.text(mark.strip())})?" for mark in self._answer)
        return f"{before} {answer} {after}"

    def calls_grammar(self, builder: MarkGrammar, expected: Expected) -> str:
        if self._bare:
            opening = f"{builder.text(_PYTHON_TAG)}?" * builder.is_special(_PYTHON_TAG)
        else:
            # After reasoning, its own grammar has the line breaks.
            spaced = self.syntax.open != self._open and expected.reasoning is ReasoningState.NONE
            opening = r"/\s{1,3}/? " * spaced + builder.mark(self._open)
        call = self._one_call(builder, expected)
        return f"{opening} {self._after_opening(builder, expected, call)}"

    def auto_grammar(self, builder: MarkGrammar, expected: Expected) -> str:
        # What the parser reads as reasoning or as a call must not pass for free text.
        closed = f"({_as_taken(self.reasoning.close)}){{0,2}}" if self.reasoning else ""
        reserved = [closed + _BARE_CALL] * self.syntax.shape.stands_alone
        if self.reasoning and expected.reasoning is ReasoningState.POSSIBLE:
            reserved.append(_as_taken(self.reasoning.open))
        text = builder.any_text([self._trigger], reserved)
        if self._answer and all(builder.is_special(mark.strip()) for mark in self._answer):
            text = self.answer_grammar(builder, expected.reasoning, text)
        if self._bare:
            return builder.one_of([text, self.calls_grammar(builder, expected)])
        call, rest = self._one_call(builder, expected), builder.mark(self._openings[self._trigger])
        opening = builder.through(self._trigger, reserved)
        options = [text, f"{opening} {rest} {self._after_opening(builder, expected, call)}"]
        return builder.one_of(options + [call] * self.syntax.shape.stands_alone)

    def _one_call(self, builder: MarkGrammar, expected: Expected) -> str:
        return builder.one_of([self.syntax.shape.grammar(builder, tool) for tool in expected.tools])

    def _after_opening(self, builder: MarkGrammar, expected: Expected, calls: str) -> str:
        syntax = self.syntax
        if expected.parallel and syntax.between is not None:
            calls = builder.separated(calls, builder.mark(syntax.between))
        ending = syntax.close.rstrip()
        return f"{calls} {builder.mark(ending)}" + r" /\n{1,2}/?" * (ending != syntax.close)


def _read_reasoning(
    reader: TextReader, parts: ReplyParts, pair: Marks, expected: Expected
) -> Parser[None]:
    marked = (yield from reader.peek(pair.open)) or (yield from reader.peek(pair.close))
    if not (marked or expected.reasoning is ReasoningState.BEGUN):
        return
    if expected.inline_reasoning:  # It stays in the text, but a call in it is still no call.
        parts.text((yield from reader.until(parts.text, pair.close.strip())) or "")
        return
    yield from reader.take(pair.open)
    parts.mark("reasoning")
    yield from reader.until(parts.text, pair.close.strip())
    parts.mark()
    yield from reader.take(pair.close)  # SmolLM3 often writes it twice.
