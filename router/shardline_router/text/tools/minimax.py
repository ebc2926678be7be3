"""MiniMax-M2, which writes each argument as an element, and strings without quotes."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from shardline_router.core.errors import excerpt, invalid
from shardline_router.core.request import Tool
from shardline_router.text.grammar_builder import GrammarBuilder, dumps
from shardline_router.text.tools.format import ToolFormat, repeated
from shardline_router.text.tools.parts import ReplyParts
from shardline_router.text.tools.reader import Parser, TextReader

_OPEN, _CLOSE = "<minimax:tool_call>", "</minimax:tool_call>"
# These schema keywords need no rule of their own in the grammar.
_ANNOTATIONS = {"type", "description", "title", "default", "examples", "$schema", "$comment"}
_DEFINITIONS = {"$defs", "definitions"}


class MiniMax(ToolFormat):
    name, signature, delimiters = "minimax-m2", _OPEN, (_OPEN, _CLOSE)

    def read_calls(
        self, reader: TextReader, parts: ReplyParts, tools: Sequence[Tool]
    ) -> Parser[None]:
        while (yield from reader.until(parts.text, _OPEN)):
            if not (yield from reader.peek("<invoke name=")):
                parts.text(_OPEN)
            while name := (yield from _read_opening_tag(reader, "invoke")):
                parts.call(name)
                properties = next((_properties(tool) for tool in tools if tool.name == name), {})
                before = "{"
                while key := (yield from _read_opening_tag(reader, "parameter")):
                    parts.arguments(f"{before}{dumps(key)}: ")
                    yield from _read_value(reader, parts, properties.get(key))
                    before = ", "
                if (yield from reader.take("</invoke>")):
                    parts.arguments("{}" if before == "{" else "}")
            yield from reader.take(_CLOSE)

    def calls_grammar(self, builder: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        call = builder.one_of([_invoke_grammar(builder, tool) for tool in tools])
        return " ".join(
            [builder.text(_OPEN + "\n"), repeated(call, "", parallel), builder.text(_CLOSE)]
        )


def _read_opening_tag(reader: TextReader, element: str) -> Parser[str | None]:
    """Reads `<element name="...">` and returns the name, or None if something else is next."""
    if not (yield from reader.take(f"<{element} name=")):
        return None
    name, delimiter = yield from reader.collect(">")
    return delimiter and name.strip("\"' ")


def _read_value(reader: TextReader, parts: ReplyParts, schema: Any) -> Parser[None]:
    if _is_unquoted(schema):
        parts.arguments('"')
        yield from reader.until(lambda text: parts.arguments(dumps(text)[1:-1]), "</parameter>")
        parts.arguments('"')
        return
    text, _ = yield from reader.collect("</parameter>")
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        value = text
    types = _types(schema)
    textual = "string" in types and types <= {"string", "null"}
    parts.arguments(dumps(text if textual and not isinstance(value, str | None) else value))


def _invoke_grammar(builder: GrammarBuilder, tool: Tool) -> str:
    schema, properties = tool.schema, _properties(tool)
    required = schema.get("required", [])
    supported = _ANNOTATIONS | _DEFINITIONS | {"properties", "required", "additionalProperties"}
    unsupported = set(schema) - supported
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        unsupported.add("required")
    if unsupported:
        raise invalid(
            "tools", f"cannot be enforced in this model's format with {excerpt(min(unsupported))}"
        )
    definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
    rule = [builder.text(f'<invoke name="{tool.name}">\n')]
    for key in dict.fromkeys([*properties, *required]):
        value_schema = properties.get(key, {})
        closing = builder.text("</parameter>")
        if not _is_unquoted(value_schema):
            value = f"{builder.json({'allOf': [value_schema]} | definitions)} {closing}"
        elif "enum" in value_schema:
            options = [builder.text(text) or '""' for text in value_schema["enum"]]
            value = f"{builder.one_of(options)} {closing}"
        else:
            value = builder.text_through("</parameter>")
        opening = builder.text(f'<parameter name="{key}">')
        rule.append(f'({opening} {value} "\\n")' + "?" * (key not in required))
    return " ".join([*rule, builder.text("</invoke>\n")])


def _properties(tool: Tool) -> dict[str, Any]:
    found = tool.schema.get("properties")
    return found if isinstance(found, dict) else {}


def _is_unquoted(schema: Any) -> bool:
    """Whether the value is written without quotes: it is any string, or an enum of strings."""
    if not isinstance(schema, dict) or schema.get("type") != "string":
        return False
    listed = schema.get("enum", [""])
    texts = isinstance(listed, list) and listed and all(isinstance(t, str) for t in listed)
    return bool(texts) and set(schema) <= _ANNOTATIONS | {"enum"}


def _types(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    if isinstance(options := schema.get("anyOf"), list):
        return {kind for option in options for kind in _types(option) or {"any"}}
    named = schema.get("type", [])
    return set(map(str, named if isinstance(named, list) else [named]))
