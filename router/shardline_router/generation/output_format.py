"""The grammar that a reply must follow, and how it splits into text, reasoning and tool calls."""

import functools
import random

from shardline_router.core.reply import Part
from shardline_router.core.request import Chat, Request, ToolChoice
from shardline_router.text.tokenizer import Tokenizer
from shardline_router.text.tools import marks
from shardline_router.text.tools.format import Expected, ReasoningState, ToolFormat
from shardline_router.text.tools.mark_grammar import MarkGrammar
from shardline_router.text.tools.parts import ReplyParts
from shardline_router.text.tools.reader import TextReader


class OutputFormat:
    """Follows from a request and its rendered prompt. The choices of one prompt share it."""

    def __init__(
        self, request: Request, prompt: str | None, tokenizer: Tokenizer, grammars: bool = True
    ) -> None:
        """Without `grammars`, strict tools are treated like the others."""
        self._format = format = tokenizer.tool_format
        chat = request.input if isinstance(request.input, Chat) else None
        self._chat, self._constraint = chat or Chat([]), request.constraint
        self._reasoning = _reasoning_state(chat, prompt or "", tokenizer)
        self._tools = tools = self._chat.usable_tools
        restricted = len(tools) < len(self._chat.tools) or any(tool.strict for tool in tools)
        self._guards_calls = grammars and bool(tools) and restricted
        self._parses = bool(tools) or (
            self._chat.separate_reasoning
            and (self._reasoning is not ReasoningState.NONE or (bool(chat) and format.wraps_answer))
        )
        calls, reasoning = tokenizer.special_in_calls, tokenizer.special_in_reasoning
        self._special = calls | reasoning
        # Special tokens that end this reply, besides the model's EOS tokens.
        self.eos_ids = tokenizer.turn_end_ids if chat else frozenset()
        # Special tokens that the parser must see, so the detokenizer must not skip them.
        needed = list(calls.values()) * bool(tools)
        if self._parses and (self._reasoning is not ReasoningState.NONE or format.wraps_answer):
            needed += reasoning.values()
        self.kept_special_ids = frozenset(needed)

    @property
    def reasoning_marks(self) -> tuple[str, str] | None:
        """The texts that open and close the reasoning, or None if this reply cannot reason."""
        if self._reasoning is ReasoningState.NONE or not (found := self._format.reasoning):
            return None
        return found.open.strip(), found.close.strip()

    @property
    def reasoning_begun(self) -> bool:
        return self._reasoning is ReasoningState.BEGUN

    def splitter(self, call_id_seed: str | None = None) -> "Splitter | None":
        """Returns a new parser for one reply, or None if the reply is plain text."""
        return Splitter(self._format, self._expected(), call_id_seed) if self._parses else None

    def names_a_mark(self, stop: str) -> bool:
        """Whether a stop string is meant for the format's marks, which no answer has."""
        known = self._format.call_marks + self._format.reasoning_marks
        return any(tag in known for tag in marks.tags(stop))

    @property
    def calls_required(self) -> bool:
        return bool(self._tools) and self._chat.tool_choice is not ToolChoice.AUTO

    @property
    def constrained(self) -> bool:
        return bool(self._constraint) or self.calls_required or self._guards_calls

    @property
    def grammar_field(self) -> str:
        """The field that an error about the grammar names."""
        return "constraint" if self._constraint and not self.calls_required else "tools"

    def grammar(self) -> str:
        """Returns llguidance's source for optional reasoning, then tool calls or an answer."""
        format, builder, expected = self._format, MarkGrammar(self._special), self._expected()
        if self.calls_required:
            rest = format.calls_grammar(builder, expected)
        elif self._constraint:
            answer = builder.constraint(self._constraint)
            options = [format.answer_grammar(builder, self._reasoning, answer)]
            options += [format.calls_grammar(builder, expected)] if self._tools else []
            rest = builder.one_of(options)
        else:
            free = {"type": "object"}
            tools = [t if t.strict else t._replace(parameters=free) for t in self._tools]
            rest = format.auto_grammar(builder, expected._replace(tools=tools))
        return builder.finish(f"{format.reasoning_grammar(builder, self._reasoning)} {rest}")

    def _expected(self) -> Expected:
        parallel = self._chat.parallel_tool_calls and not isinstance(self._chat.tool_choice, str)
        inline = not self._chat.separate_reasoning
        return Expected(self._reasoning, self._tools, parallel, self.constrained, inline)


def _reasoning_state(chat: Chat | None, prompt: str, tokenizer: Tokenizer) -> ReasoningState:
    if not (chat and tokenizer.template):
        return ReasoningState.NONE
    if not chat.continue_final_message:
        return tokenizer.tool_format.reasoning_state(prompt)
    begun = tokenizer.template.prefilled_reasoning(chat) is not None
    return ReasoningState.BEGUN if begun else ReasoningState.NONE


class Splitter:
    """Splits one reply's text into answer, reasoning and tool calls while it streams.

    The result does not depend on how the text is divided among the calls of `push`.
    """

    def __init__(self, format: ToolFormat, expected: Expected, call_id_seed: str | None) -> None:
        self._reader = TextReader()
        source = random.Random(call_id_seed) if call_id_seed else random.SystemRandom()
        self._parts = ReplyParts(functools.partial(format.new_call_id, source), expected.parallel)
        self._parser = format.read(self._reader, self._parts, expected)

    @property
    def called(self) -> bool:
        return self._parts.num_calls > 0

    @property
    def reasoning(self) -> bool:
        """Whether the text so far ends inside the reasoning."""
        return self._parts.kind == "reasoning"

    def push(self, text: str, last: bool, cut_short: bool = False) -> list[Part]:
        """Returns the new deltas. `last` flushes what was held back."""
        self._reader.unread += text
        self._reader.ended, self._reader.cut_short = last, cut_short
        next(self._parser, None)
        return self._parts.take(last)
