"""The formats whose calls are JSON objects."""

import json
import secrets
import string
from collections.abc import Collection, Sequence

from shardline_router.core.request import Tool
from shardline_router.text.grammar_builder import GrammarBuilder
from shardline_router.text.tools.format import ToolFormat, repeated
from shardline_router.text.tools.parts import ReplyParts
from shardline_router.text.tools.reader import Parser, TextReader

_ARGUMENTS = ("arguments", "parameters")


class Hermes(ToolFormat):
    """<tool_call>{"name": ..., "arguments": {...}}</tool_call>, as Qwen writes too."""

    name, signature, delimiters = "hermes", "<tool_call>", ("<tool_call>", "</tool_call>")

    def read_calls(
        self, reader: TextReader, parts: ReplyParts, tools: Sequence[Tool]
    ) -> Parser[None]:
        while delimiter := (yield from reader.until(parts.text, "<tool_call>")):
            reader.recent()
            if (yield from _read_object(reader, parts)):
                yield from reader.take("</tool_call>")
            else:
                parts.text(delimiter + reader.recent())

    def calls_grammar(self, builder: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        call = _object_grammar(builder, tools, "arguments")
        wrapped = " ".join([builder.text("<tool_call>\n"), call, builder.text("\n</tool_call>")])
        return repeated(wrapped, builder.text("\n"), parallel)


class Llama3(ToolFormat):
    """A reply that is {"name": ..., "parameters": {...}}, or several with semicolons between."""

    name = "llama3"
    signature = "ipython"
    delimiters = ("<|python_tag|>",)
    eos_tokens = ("<|eom_id|>",)

    def read_calls(
        self, reader: TextReader, parts: ReplyParts, tools: Sequence[Tool]
    ) -> Parser[None]:
        # Only a known tool name distinguishes a call from an answer that is JSON.
        names = {tool.name for tool in tools}
        while True:
            reader.recent()
            while (yield from _read_object(reader, parts, names)):
                yield from reader.take(";")
                reader.recent()
            parts.text(reader.recent())
            if not (yield from reader.until(parts.text, "<|python_tag|>")):
                return

    def calls_grammar(self, builder: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        return repeated(_object_grammar(builder, tools, "parameters"), builder.text("; "), parallel)


class Mistral(ToolFormat):
    """[TOOL_CALLS] and a JSON list; in later models, [TOOL_CALLS]name[ARGS]{...} for each."""

    name, signature, delimiters = "mistral", "[TOOL_CALLS]", ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

    def new_call_id(self) -> str:
        """Mistral's templates accept only ids of nine letters and digits."""
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))

    def read_calls(
        self, reader: TextReader, parts: ReplyParts, tools: Sequence[Tool]
    ) -> Parser[None]:
        while (yield from reader.until(parts.text, "[TOOL_CALLS]")):
            reader.recent()
            if (yield from reader.take("[")):
                while (yield from _read_object(reader, parts)):
                    yield from reader.take(",")
                    yield from reader.take("]")
                    reader.recent()
            else:
                head, delimiter = yield from reader.collect("[ARGS]", "{")
                if delimiter and (name := head.partition("[CALL_ID]")[0].strip()):
                    reader.unread = delimiter.removeprefix("[ARGS]") + reader.unread
                    parts.call(name)
                    yield from reader.json_text(parts.arguments)
                    continue
            parts.text(reader.recent())

    def calls_grammar(self, builder: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        opening = builder.text("[TOOL_CALLS]")
        if "[ARGS]" not in self.template:
            calls = repeated(_object_grammar(builder, tools, "arguments"), '", "', parallel)
            return f'{opening} " "? "[" {calls} "]"'
        named = [f"{builder.text(t.name + '[ARGS]')} {builder.json(t.schema)}" for t in tools]
        return repeated(f"{opening} {builder.one_of(named)}", "", parallel)


def _read_object(
    reader: TextReader, parts: ReplyParts, names: Collection[str] | None = None
) -> Parser[bool]:
    """Reads a JSON object, and returns whether it was a tool call.

    Arguments that come after the name are streamed. Those before it wait for the object's end.
    """
    begun, arguments = False, "{}"
    more = yield from reader.take("{")
    while more:
        key = yield from reader.json()
        known = begun or key in ("name", "type", "id", *_ARGUMENTS)
        if not known or not (yield from reader.take(":")):
            break
        if key in _ARGUMENTS and begun and arguments and (yield from reader.peek("{")):
            yield from reader.json_text(parts.arguments)
            arguments = ""
        else:
            value = yield from reader.json()
            if key == "name" and not begun:
                if not (value and isinstance(value, str) and (names is None or value in names)):
                    return False
                parts.call(value)
                begun = True
            elif key in _ARGUMENTS and arguments and value:
                arguments = value if isinstance(value, str) else json.dumps(value)
        more = yield from reader.take(",")
    if begun and (yield from reader.take("}")):
        parts.arguments(arguments)
    return begun


def _object_grammar(builder: GrammarBuilder, tools: Sequence[Tool], key: str) -> str:
    return builder.one_of(
        [
            builder.text(f'{{"name": "{tool.name}", "{key}": ')
            + f' {builder.json(tool.schema)} "}}"'
            for tool in tools
        ]
    )
