"""gpt-oss, whose reply is a series of messages, each with a channel and perhaps a recipient."""

import re
from collections.abc import Sequence

from shardline_router.core.request import Tool
from shardline_router.text.grammar_source import Source
from shardline_router.text.tools.format import Format, Reasoning
from shardline_router.text.tools.parts import Parts
from shardline_router.text.tools.reader import Reader, Reading

_RECIPIENT = re.compile(r"to=functions\.([\w.-]+)")


class Harmony(Format):
    name, telltale, ends = "gpt-oss", "<|channel|>", ("<|call|>", "<|return|>")
    marks = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
    reasons_inline = False

    def __init__(self, template: str) -> None:
        super().__init__(template)
        self.thinking = self.marks

    def reasoning_after(self, prompt: str) -> Reasoning:
        """NONE stands for a prompt that ends inside a message."""
        return Reasoning.POSSIBLE if prompt.endswith("<|start|>assistant") else Reasoning.NONE

    def read(
        self, reader: Reader, parts: Parts, reasoning: Reasoning, tools: Sequence[Tool]
    ) -> Reading[None]:
        if reasoning is Reasoning.NONE:
            yield from reader.until(parts.text, "<|end|>")
        yield from self.read_calls(reader, parts, tools)

    def read_calls(self, reader: Reader, parts: Parts, tools: Sequence[Tool]) -> Reading[None]:
        while True:
            header, mark = yield from reader.collect("<|message|>")
            if not mark:
                parts.text("" if "<|" in header or "to=" in header else header)
                return
            if tools and (recipient := _RECIPIENT.search(header)):
                parts.call(recipient[1])
                yield from reader.until(parts.arguments, "<|end|>")
            else:
                private = "<|channel|>analysis" in header or "to=" in header
                yield from reader.until(parts.reasoning if private else parts.text, "<|end|>")

    def reasoning_grammar(self, source: Source, reasoning: Reasoning) -> str:
        if reasoning is Reasoning.NONE:
            return ""
        opening = source.text("<|channel|>analysis<|message|>")
        return f"({opening} {source.through('<|end|>')} {source.text('<|start|>assistant')})?"

    def answer_grammar(self, source: Source, reasoning: Reasoning, answer: str) -> str:
        if reasoning is Reasoning.NONE:
            return answer
        return f"{source.text('<|channel|>final<|message|>')} {answer}"

    def calls_grammar(self, source: Source, tools: Sequence[Tool], parallel: bool) -> str:
        """One call, as a call ends its turn."""
        header = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>"
        return source.one_of(
            [f"{source.text(header.format(t.name))} {source.json(t.schema)}" for t in tools]
        )
