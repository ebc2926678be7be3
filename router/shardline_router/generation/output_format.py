"""What a reply is made of: the grammar that it must follow, and the parts that it splits into."""

from shardline_router.core.request import Chat, Request, ToolCallDelta, ToolChoice
from shardline_router.text.grammar_source import Source
from shardline_router.text.tokenizer import Tokenizer
from shardline_router.text.tools.format import Reasoning
from shardline_router.text.tools.parts import Parts
from shardline_router.text.tools.reader import Reader


class OutputFormat:
    def __init__(self, request: Request, prompt: str | None, tokenizer: Tokenizer) -> None:
        self.format, self._constraint = tokenizer.tool_format, request.constraint
        chat = request.input if isinstance(request.input, Chat) else None
        self._chat = chat or Chat([])
        self._reasoning = self.format.reasoning_after(prompt or "") if chat else Reasoning.NONE
        self._tools = self._chat.usable_tools
        self._split_reasoning = self._reasoning is not Reasoning.NONE and (
            self._chat.separate_reasoning or bool(self._tools)
        )
        self._special = tokenizer.special_among((*self.format.marks, *self.format.thinking))
        self.ends = frozenset(tokenizer.special_among(self.format.ends if chat else ()).values())
        marks = self.format.marks * bool(self._tools) + self.format.thinking * self._split_reasoning
        self.marks = frozenset(tokenizer.special_among(marks).values())

    def splitter(self) -> "Splitter | None":
        if not (self._tools or self._split_reasoning):
            return None
        return Splitter(self, self._chat, self._reasoning)

    @property
    def calls_required(self) -> bool:
        return bool(self._tools) and self._chat.tool_choice is not ToolChoice.AUTO

    @property
    def constrained(self) -> bool:
        return bool(self._constraint) or self.calls_required

    def grammar(self) -> str:
        """A model may reason first; and where it may call a tool, it need not answer."""
        source, options = Source(self._special), []
        if self._tools:
            several = self._chat.parallel_tool_calls and not isinstance(self._chat.tool_choice, str)
            options.append(self.format.calls_grammar(source, self._tools, several))
        if self._constraint and not self.calls_required:
            answer = source.constraint(self._constraint)
            options.append(self.format.answer_grammar(source, self._reasoning, answer))
        opening = self.format.reasoning_grammar(source, self._reasoning)
        return source.finish(f"{opening} {source.one_of(options)}")


class Splitter:
    """Sorts a reply's text, as it comes, into answer, reasoning and tool calls."""

    def __init__(self, shape: OutputFormat, chat: Chat, reasoning: Reasoning) -> None:
        self._reader, self._parts = Reader(), Parts(shape.format.new_id, chat.parallel_tool_calls)
        if not chat.separate_reasoning and shape.format.reasons_inline:
            reasoning = Reasoning.NONE
        self._parser = shape.format.read(self._reader, self._parts, reasoning, chat.usable_tools)
        self._separate = chat.separate_reasoning

    @property
    def called(self) -> bool:
        return self._parts.calls > 0

    def push(self, text: str, last: bool) -> tuple[str, str, list[ToolCallDelta]]:
        self._reader.unread += text
        self._reader.ended = last
        next(self._parser, None)
        text, reasoning, calls = self._parts.take(last)
        return (text, reasoning, calls) if self._separate else (reasoning + text, "", calls)
