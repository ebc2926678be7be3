"""The grammar that a reply must follow, and how it splits into text, reasoning and tool calls."""

from shardline_router.core.reply import Part
from shardline_router.core.request import Chat, Request, ToolChoice
from shardline_router.text.grammar_builder import GrammarBuilder
from shardline_router.text.tokenizer import Tokenizer
from shardline_router.text.tools.format import ReasoningState, ToolFormat
from shardline_router.text.tools.parts import ReplyParts
from shardline_router.text.tools.reader import TextReader


class OutputFormat:
    """Follows from a request and its rendered prompt. The choices of one prompt share it."""

    def __init__(self, request: Request, prompt: str | None, tokenizer: Tokenizer) -> None:
        self._tool_format = format = tokenizer.tool_format
        chat = request.input if isinstance(request.input, Chat) else None
        self._chat, self._constraint = chat or Chat([]), request.constraint
        self._reasoning = format.reasoning_state(prompt or "") if chat else ReasoningState.NONE
        self._tools = self._chat.usable_tools
        self._split_reasoning = self._reasoning is not ReasoningState.NONE and (
            self._chat.separate_reasoning or bool(self._tools)
        )
        find_special = tokenizer.find_special_tokens
        self._special = find_special((*format.delimiters, *format.reasoning_delimiters))
        # Special tokens that end this reply, besides the model's EOS tokens.
        self.eos_ids = frozenset(find_special(format.eos_tokens if chat else ()).values())
        # Special tokens that the parser must see, so the detokenizer must not skip them.
        needed = format.delimiters if self._tools else ()
        needed += format.reasoning_delimiters if self._split_reasoning else ()
        self.kept_special_ids = frozenset(find_special(needed).values())

    def splitter(self) -> "Splitter | None":
        """Returns a new parser for one reply, or None if the reply is plain text."""
        if not (self._tools or self._split_reasoning):
            return None
        return Splitter(self._tool_format, self._chat, self._reasoning)

    @property
    def calls_required(self) -> bool:
        return bool(self._tools) and self._chat.tool_choice is not ToolChoice.AUTO

    @property
    def constrained(self) -> bool:
        return bool(self._constraint) or self.calls_required

    def grammar(self) -> str:
        """Returns llguidance's source for optional reasoning, then tool calls or an answer."""
        builder, options = GrammarBuilder(self._special), []
        if self._tools:
            names_one_tool = isinstance(self._chat.tool_choice, str)
            parallel = self._chat.parallel_tool_calls and not names_one_tool
            options.append(self._tool_format.calls_grammar(builder, self._tools, parallel))
        if self._constraint and not self.calls_required:
            answer = builder.constraint(self._constraint)
            options.append(self._tool_format.answer_grammar(builder, self._reasoning, answer))
        reasoning = self._tool_format.reasoning_grammar(builder, self._reasoning)
        return builder.finish(f"{reasoning} {builder.one_of(options)}")


class Splitter:
    """Splits one reply's text into answer, reasoning and tool calls while it streams.

    The result does not depend on how the text is divided among the calls of `push`.
    """

    def __init__(self, format: ToolFormat, chat: Chat, reasoning: ReasoningState) -> None:
        self._reader = TextReader()
        self._parts = ReplyParts(format.new_call_id, chat.parallel_tool_calls)
        if not chat.separate_reasoning and format.can_inline_reasoning:
            reasoning = ReasoningState.NONE
        self._parser = format.read(self._reader, self._parts, reasoning, chat.usable_tools)
        self._separate = chat.separate_reasoning

    @property
    def called(self) -> bool:
        return self._parts.calls > 0

    def push(self, text: str, last: bool) -> tuple[str, str, list[Part]]:
        """Returns the new answer, reasoning and tool calls. `last` flushes what was held back."""
        self._reader.unread += text
        self._reader.ended = last
        next(self._parser, None)
        text, reasoning, calls = self._parts.take(last)
        return (text, reasoning, calls) if self._separate else (reasoning + text, "", calls)
