"""gpt-oss, whose reply is a series of messages, each with a channel and perhaps a recipient."""

import re
from collections.abc import Sequence

from shardline_router.core.request import Tool
from shardline_router.text.grammar_builder import GrammarBuilder
from shardline_router.text.tools.format import ReasoningState, ToolFormat
from shardline_router.text.tools.parts import ReplyParts
from shardline_router.text.tools.reader import Parser, TextReader

_RECIPIENT = re.compile(r"to=functions\.([\w.-]+)")


class Harmony(ToolFormat):
    name, signature, eos_tokens = "gpt-oss", "<|channel|>", ("<|call|>", "<|return|>")
    delimiters = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
    can_inline_reasoning = False

    def __init__(self, template: str) -> None:
        super().__init__(template)
        self.reasoning_delimiters = self.delimiters

    def reasoning_state(self, prompt: str) -> ReasoningState:
        """Returns NONE if the prompt ends inside a message, which the reply then continues."""
        return (
            ReasoningState.POSSIBLE
            if prompt.endswith("<|start|>assistant")
            else ReasoningState.NONE
        )

    def read(
        self,
        reader: TextReader,
        parts: ReplyParts,
        reasoning: ReasoningState,
        tools: Sequence[Tool],
    ) -> Parser[None]:
        if reasoning is ReasoningState.NONE:
            yield from reader.until(parts.text, "<|end|>")
        yield from self.read_calls(reader, parts, tools)

    def read_calls(
        self, reader: TextReader, parts: ReplyParts, tools: Sequence[Tool]
    ) -> Parser[None]:
        while True:
            header, delimiter = yield from reader.collect("<|message|>")
            if not delimiter:
                parts.text("" if "<|" in header or "to=" in header else header)
                return
            if tools and (recipient := _RECIPIENT.search(header)):
                parts.call(recipient[1])
                yield from reader.until(parts.arguments, "<|end|>")
            else:
                private = "<|channel|>analysis" in header or "to=" in header
                yield from reader.until(parts.reasoning if private else parts.text, "<|end|>")

    def reasoning_grammar(self, builder: GrammarBuilder, reasoning: ReasoningState) -> str:
        if reasoning is ReasoningState.NONE:
            return ""
        opening = builder.text("<|channel|>analysis<|message|>")
        return (
            f"({opening} {builder.text_through('<|end|>')} {builder.text('<|start|>assistant')})?"
        )

    def answer_grammar(
        self, builder: GrammarBuilder, reasoning: ReasoningState, answer: str
    ) -> str:
        if reasoning is ReasoningState.NONE:
            return answer
        return f"{builder.text('<|channel|>final<|message|>')} {answer}"

    def calls_grammar(self, builder: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        """Matches only one call, because a call ends the model's turn."""
        header = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>"
        return builder.one_of(
            [f"{builder.text(header.format(t.name))} {builder.json(t.schema)}" for t in tools]
        )
