"""The interface of a tool format."""

import abc
import enum
import random
import string
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from shardline_router.core.request import Tool
from shardline_router.text.tools.mark_grammar import MarkGrammar
from shardline_router.text.tools.parts import ReplyParts
from shardline_router.text.tools.reader import Parser, TextReader

Call: TypeAlias = tuple[str, Mapping[str, Any]]  # a tool's name, and the arguments


class Marks(NamedTuple):
    open: str
    close: str


class ReasoningState(enum.Enum):
    """Whether the reply starts with reasoning, judging by the end of the prompt."""

    NONE = enum.auto()  # It cannot.
    POSSIBLE = enum.auto()  # The model may open a reasoning section.
    BEGUN = enum.auto()  # The prompt has already opened one.


class Expected(NamedTuple):
    """What one reply may have."""

    reasoning: ReasoningState
    tools: Sequence[Tool]
    parallel: bool = True
    enforced: bool = False  # whether a grammar shapes its calls
    inline_reasoning: bool = False  # whether reasoning stays in the text


class ToolFormat(abc.ABC):
    """How one model writes tool calls and reasoning.

    `read` parses a reply while it streams, and the `_grammar` methods force the model to write one.
    The parser must accept whatever the grammar allows. One instance serves all requests, so it
    keeps no state about a reply.
    """

    name: str
    reasoning: Marks | None
    call_marks: str  # All marks of calls, joined. Any part of it may be a special token.
    reasoning_marks: str  # the same for reasoning, and for what surrounds an answer
    wraps_answer = False  # whether an answer has marks around it
    short_ids = False  # Mistral's models know only ids of nine letters and digits.

    def new_call_id(self, source: random.Random) -> str:
        if self.short_ids:
            return "".join(source.choices(string.ascii_letters + string.digits, k=9))
        return f"call_{source.randbytes(12).hex()}"

    @abc.abstractmethod
    def reasoning_state(self, prompt: str) -> ReasoningState:
        """For a prompt that ends by opening the assistant's turn."""

    @abc.abstractmethod
    def read(self, reader: TextReader, parts: ReplyParts, expected: Expected) -> Parser[None]:
        """Parses a whole reply from `reader` into `parts`. A malformed call becomes text."""

    @abc.abstractmethod
    def write(self, calls: Sequence[Call]) -> str:
        """Writes calls as the model would, for a chat template that does not."""

    @abc.abstractmethod
    def reasoning_grammar(self, builder: MarkGrammar, reasoning: ReasoningState) -> str:
        """Matches the reasoning section that may come before an answer or a tool call."""

    @abc.abstractmethod
    def answer_grammar(self, builder: MarkGrammar, reasoning: ReasoningState, answer: str) -> str:
        """Wraps the grammar of the request's constraint in whatever this format puts around it."""

    @abc.abstractmethod
    def calls_grammar(self, builder: MarkGrammar, expected: Expected) -> str:
        """Matches one call of any of the tools, or one or more if they may be parallel."""

    @abc.abstractmethod
    def auto_grammar(self, builder: MarkGrammar, expected: Expected) -> str:
        """Matches any text, but a call that begins in it must go on as in `calls_grammar`."""
