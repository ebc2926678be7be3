"""What a format must say, and what most of them share: reasoning between two marks."""

import abc
import enum
import secrets
from collections.abc import Sequence

from shardline_router.core.request import Tool
from shardline_router.text.grammar_source import Source
from shardline_router.text.tools.parts import Parts
from shardline_router.text.tools.reader import Reader, Reading

_THINKING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


class Reasoning(enum.Enum):
    """Where a prompt leaves off."""

    NONE = enum.auto()
    POSSIBLE = enum.auto()
    BEGUN = enum.auto()


class Format(abc.ABC):
    name: str
    telltale: str  # in the chat template
    marks: tuple[str, ...]  # of calls; any may be a special token
    ends: tuple[str, ...] = ()  # tokens that end a turn, and that some checkpoints do not list
    reasons_inline = True  # so that its reasoning can be left in the text as it is

    def __init__(self, template: str) -> None:
        self.template = template
        self.thinking: tuple[str, ...] = next((own for own in _THINKING if own[1] in template), ())

    def new_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def reasoning_after(self, prompt: str) -> Reasoning:
        end = prompt[-64:].rstrip()
        if not self.thinking or end.endswith(self.thinking[1]):
            return Reasoning.NONE
        return Reasoning.BEGUN if end.endswith(self.thinking[0]) else Reasoning.POSSIBLE

    def read(
        self, reader: Reader, parts: Parts, reasoning: Reasoning, tools: Sequence[Tool]
    ) -> Reading[None]:
        if reasoning is Reasoning.BEGUN or (
            reasoning is Reasoning.POSSIBLE and (yield from reader.take(self.thinking[0]))
        ):
            yield from reader.until(parts.reasoning, self.thinking[1])
            parts.text.after_mark = True
        if tools:
            yield from self.read_calls(reader, parts, tools)
        yield from reader.until(parts.text)

    @abc.abstractmethod
    def read_calls(self, reader: Reader, parts: Parts, tools: Sequence[Tool]) -> Reading[None]:
        """What looks like a call, but is none, stays text."""

    def reasoning_grammar(self, source: Source, reasoning: Reasoning) -> str:
        if reasoning is Reasoning.NONE:
            return ""
        rest = source.through(self.thinking[1]) + r" /\n{1,2}/?"
        return (
            rest if reasoning is Reasoning.BEGUN else f"({source.text(self.thinking[0])} {rest})?"
        )

    def answer_grammar(self, source: Source, reasoning: Reasoning, answer: str) -> str:
        return answer

    @abc.abstractmethod
    def calls_grammar(self, source: Source, tools: Sequence[Tool], parallel: bool) -> str: ...


def repeated(item: str, between: str, parallel: bool) -> str:
    return f"{item} ({between} {item})*" if parallel else item
