"""Channels, as in gpt-oss: a reply is a series of messages, and a call is one with a recipient."""

import re
from collections.abc import Sequence

from shardline_router.core.reply import PartKind
from shardline_router.text.grammar_builder import dumps
from shardline_router.text.tools.format import Call, Expected, Marks, ReasoningState, ToolFormat
from shardline_router.text.tools.mark_grammar import MarkGrammar
from shardline_router.text.tools.parts import ReplyParts
from shardline_router.text.tools.reader import Parser, TextReader

_RECIPIENT = re.compile(r"to=functions\.([\w.-]+)")
_END, _NEXT = "<|end|>", "<|start|>assistant"
# The model writes the first order, and its template the second.
_HEADERS = (
    "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>",
    " to=functions.{}<|channel|>commentary json<|message|>",
)


class Harmony(ToolFormat):
    name = "gpt-oss"
    reasoning = Marks("<|channel|>analysis<|message|>", _END + _NEXT)
    call_marks = reasoning_marks = "<|start|><|channel|><|constrain|><|message|><|end|>"

    def reasoning_state(self, prompt: str) -> ReasoningState:
        """Returns NONE if the prompt ends inside a message, which the reply then continues."""
        return ReasoningState.POSSIBLE if prompt.endswith(_NEXT) else ReasoningState.NONE

    def read(self, reader: TextReader, parts: ReplyParts, expected: Expected) -> Parser[None]:
        reasoning: PartKind = "text" if expected.inline_reasoning else "reasoning"
        if expected.reasoning is not ReasoningState.POSSIBLE:
            if expected.reasoning is ReasoningState.BEGUN:
                parts.kind = reasoning
            yield from reader.until(parts.text, _END)
        while True:
            header, delimiter = yield from reader.collect("<|message|>")
            if not delimiter:
                parts.text("" if "<|" in header or "to=" in header else header)
                return
            if expected.tools and (recipient := _RECIPIENT.search(header)):
                parts.call(recipient[1])
                yield from reader.json_text(parts.arguments)
                yield from reader.collect(_END)
            else:
                private = "<|channel|>analysis" in header or "to=" in header
                parts.mark(reasoning if private else "text")
                yield from reader.until(parts.text, _END)

    def write(self, calls: Sequence[Call]) -> str:
        return (_END + _NEXT).join(_HEADERS[0].format(name) + dumps(args) for name, args in calls)

    def reasoning_grammar(self, builder: MarkGrammar, reasoning: ReasoningState) -> str:
        rest = f"{builder.through(_END)} {builder.text(_NEXT)}"
        return {
            ReasoningState.NONE: "",
            ReasoningState.POSSIBLE: f"({builder.text(self.reasoning.open)} {rest})?",
            ReasoningState.BEGUN: rest,
        }[reasoning]

    def answer_grammar(self, builder: MarkGrammar, reasoning: ReasoningState, answer: str) -> str:
        if reasoning is ReasoningState.NONE:
            return answer
        return f"{builder.text('<|channel|>final<|message|>')} {answer}"

    def calls_grammar(self, builder: MarkGrammar, expected: Expected) -> str:
        """Matches only one call, because a call ends the model's turn."""
        calls = []
        for tool in expected.tools:
            headers = [builder.text(header.format(tool.name)) for header in _HEADERS]
            calls.append(f"{builder.one_of(headers)} {builder.json(tool.schema)}")
        inside_message = expected.reasoning is ReasoningState.NONE
        return f"{builder.text(_END + _NEXT) * inside_message} {builder.one_of(calls)}"

    def auto_grammar(self, builder: MarkGrammar, expected: Expected) -> str:
        answer = self.answer_grammar(builder, expected.reasoning, builder.any_text([_END]))
        preamble = " ".join(
            [
                builder.text("<|channel|>commentary<|message|>"),
                builder.through(_END),
                builder.text(_NEXT),
            ]
        )
        return builder.one_of([answer, f"({preamble})? {self.calls_grammar(builder, expected)}"])
