"""The formats whose calls are JSON objects."""

import json
import secrets
import string
from collections.abc import Collection, Sequence

from shardline_router.core.request import Tool
from shardline_router.text.grammar_source import Source
from shardline_router.text.tools.format import Format, repeated
from shardline_router.text.tools.parts import Parts
from shardline_router.text.tools.reader import Reader, Reading

_ARGUMENTS = ("arguments", "parameters")


class Hermes(Format):
    """<tool_call>{"name": ..., "arguments": {...}}</tool_call>, as Qwen writes too."""

    name, telltale, marks = "hermes", "<tool_call>", ("<tool_call>", "</tool_call>")

    def read_calls(self, reader: Reader, parts: Parts, tools: Sequence[Tool]) -> Reading[None]:
        while mark := (yield from reader.until(parts.text, "<tool_call>")):
            reader.recent()
            if (yield from _read_object(reader, parts)):
                yield from reader.take("</tool_call>")
            else:
                parts.text(mark + reader.recent())

    def calls_grammar(self, source: Source, tools: Sequence[Tool], parallel: bool) -> str:
        call = _object_grammar(source, tools, "arguments")
        marked = " ".join([source.text("<tool_call>\n"), call, source.text("\n</tool_call>")])
        return repeated(marked, source.text("\n"), parallel)


class Llama3(Format):
    """A reply that is {"name": ..., "parameters": {...}}, or several with semicolons between."""

    name, telltale, marks, ends = "llama3", "ipython", ("<|python_tag|>",), ("<|eom_id|>",)

    def read_calls(self, reader: Reader, parts: Parts, tools: Sequence[Tool]) -> Reading[None]:
        # Nothing else tells a call from an answer in JSON.
        names = {tool.name for tool in tools}
        while True:
            reader.recent()
            while (yield from _read_object(reader, parts, names)):
                yield from reader.take(";")
                reader.recent()
            parts.text(reader.recent())
            if not (yield from reader.until(parts.text, "<|python_tag|>")):
                return

    def calls_grammar(self, source: Source, tools: Sequence[Tool], parallel: bool) -> str:
        return repeated(_object_grammar(source, tools, "parameters"), source.text("; "), parallel)


class Mistral(Format):
    """[TOOL_CALLS] and a JSON list; in later models, [TOOL_CALLS]name[ARGS]{...} for each."""

    name, telltale, marks = "mistral", "[TOOL_CALLS]", ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

    def new_id(self) -> str:
        """Its templates refuse any other kind."""
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))

    def read_calls(self, reader: Reader, parts: Parts, tools: Sequence[Tool]) -> Reading[None]:
        while (yield from reader.until(parts.text, "[TOOL_CALLS]")):
            reader.recent()
            if (yield from reader.take("[")):
                while (yield from _read_object(reader, parts)):
                    yield from reader.take(",")
                    yield from reader.take("]")
                    reader.recent()
            else:
                head, mark = yield from reader.collect("[ARGS]", "{")
                if mark and (name := head.partition("[CALL_ID]")[0].strip()):
                    reader.unread = mark.removeprefix("[ARGS]") + reader.unread
                    parts.call(name)
                    yield from reader.json_text(parts.arguments)
                    continue
            parts.text(reader.recent())

    def calls_grammar(self, source: Source, tools: Sequence[Tool], parallel: bool) -> str:
        opening = source.text("[TOOL_CALLS]")
        if "[ARGS]" not in self.template:
            calls = repeated(_object_grammar(source, tools, "arguments"), '", "', parallel)
            return f'{opening} " "? "[" {calls} "]"'
        named = [f"{source.text(t.name + '[ARGS]')} {source.json(t.schema)}" for t in tools]
        return repeated(f"{opening} {source.one_of(named)}", "", parallel)


def _read_object(
    reader: Reader, parts: Parts, names: Collection[str] | None = None
) -> Reading[bool]:
    """Whether it was a call. Arguments that follow the name are passed on as they come."""
    begun, arguments = False, "{}"
    more = yield from reader.take("{")
    while more:
        key = yield from reader.json()
        known = begun or key in ("name", "type", "id", *_ARGUMENTS)
        if not known or not (yield from reader.take(":")):
            break
        if key in _ARGUMENTS and begun and arguments and (yield from reader.sees("{")):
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


def _object_grammar(source: Source, tools: Sequence[Tool], key: str) -> str:
    return source.one_of(
        [
            source.text(f'{{"name": "{tool.name}", "{key}": ') + f' {source.json(tool.schema)} "}}"'
            for tool in tools
        ]
    )
