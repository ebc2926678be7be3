"""The interface of a tool format, and the handling of reasoning that most formats share."""

import abc
import enum
import secrets
from collections.abc import Sequence

from shardline_router.core.request import Tool
from shardline_router.text.grammar_builder import GrammarBuilder
from shardline_router.text.tools.parts import ReplyParts
from shardline_router.text.tools.reader import Parser, TextReader

_REASONING_DELIMITERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


class ReasoningState(enum.Enum):
    """Whether the reply starts with reasoning, judging by the end of the prompt."""

    NONE = enum.auto()  # It cannot.
    POSSIBLE = enum.auto()  # The model may open a reasoning section.
    BEGUN = enum.auto()  # The prompt has already opened one.


class ToolFormat(abc.ABC):
    """How one family of models writes tool calls and reasoning.

    The `read` methods parse a reply while it streams, and the `_grammar` methods force the model
    to write one. The parser must accept whatever the grammar allows. One instance serves all
    requests, so it keeps no state about a reply.
    """

    name: str
    signature: str  # Text that identifies this format in a chat template.
    delimiters: tuple[str, ...]  # These surround tool calls. Any of them may be a special token.
    eos_tokens: tuple[str, ...] = ()  # These end a turn, but some checkpoints do not list them.
    can_inline_reasoning = True  # Whether reasoning may stay in the text with its delimiters.

    def __init__(self, template: str) -> None:
        self.template = template
        self.reasoning_delimiters: tuple[str, ...] = next(
            (pair for pair in _REASONING_DELIMITERS if pair[1] in template), ()
        )

    def new_call_id(self) -> str:
        """Makes an id for a tool call."""
        return f"call_{secrets.token_hex(12)}"

    def reasoning_state(self, prompt: str) -> ReasoningState:
        end = prompt[-64:].rstrip()
        if not self.reasoning_delimiters or end.endswith(self.reasoning_delimiters[1]):
            return ReasoningState.NONE
        return (
            ReasoningState.BEGUN
            if end.endswith(self.reasoning_delimiters[0])
            else ReasoningState.POSSIBLE
        )

    def read(
        self,
        reader: TextReader,
        parts: ReplyParts,
        reasoning: ReasoningState,
        tools: Sequence[Tool],
    ) -> Parser[None]:
        """Parses a whole reply from `reader` into `parts`."""
        if reasoning is ReasoningState.BEGUN or (
            reasoning is ReasoningState.POSSIBLE
            and (yield from reader.take(self.reasoning_delimiters[0]))
        ):
            yield from reader.until(parts.reasoning, self.reasoning_delimiters[1])
            parts.text.after_delimiter = True
        if tools:
            yield from self.read_calls(reader, parts, tools)
        yield from reader.until(parts.text)

    @abc.abstractmethod
    def read_calls(
        self, reader: TextReader, parts: ReplyParts, tools: Sequence[Tool]
    ) -> Parser[None]:
        """Parses tool calls and the text around them. A malformed call is passed on as text."""

    def reasoning_grammar(self, builder: GrammarBuilder, reasoning: ReasoningState) -> str:
        """Matches the reasoning section that may come before an answer or a tool call."""
        if reasoning is ReasoningState.NONE:
            return ""
        rest = builder.text_through(self.reasoning_delimiters[1]) + r" /\n{1,2}/?"
        return (
            rest
            if reasoning is ReasoningState.BEGUN
            else f"({builder.text(self.reasoning_delimiters[0])} {rest})?"
        )

    def answer_grammar(
        self, builder: GrammarBuilder, reasoning: ReasoningState, answer: str
    ) -> str:
        """Wraps the grammar of the request's constraint in whatever this format puts around it."""
        return answer

    @abc.abstractmethod
    def calls_grammar(self, builder: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        """Matches one call of any of the tools, or one or more if `parallel`."""


def repeated(item: str, between: str, parallel: bool) -> str:
    return f"{item} ({between} {item})*" if parallel else item
