"""MiniMax-M2, which writes each argument as an element, and strings without quotes."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from shardline_router.core.errors import excerpt, invalid
from shardline_router.core.request import Tool
from shardline_router.text.grammar_source import Source, dumps
from shardline_router.text.tools.format import Format, repeated
from shardline_router.text.tools.parts import Parts
from shardline_router.text.tools.reader import Reader, Reading

_OPEN, _CLOSE = "<minimax:tool_call>", "</minimax:tool_call>"
_NOTES = {"type", "description", "title", "default", "examples", "$schema", "$comment"}
_SHARED = {"$defs", "definitions"}


class MiniMax(Format):
    name, telltale, marks = "minimax-m2", _OPEN, (_OPEN, _CLOSE)

    def read_calls(self, reader: Reader, parts: Parts, tools: Sequence[Tool]) -> Reading[None]:
        while (yield from reader.until(parts.text, _OPEN)):
            if not (yield from reader.sees("<invoke name=")):
                parts.text(_OPEN)
            while name := (yield from _opening(reader, "invoke")):
                parts.call(name)
                known = next((_properties(tool) for tool in tools if tool.name == name), {})
                before = "{"
                while key := (yield from _opening(reader, "parameter")):
                    parts.arguments(f"{before}{dumps(key)}: ")
                    yield from _read_value(reader, parts, known.get(key))
                    before = ", "
                if (yield from reader.take("</invoke>")):
                    parts.arguments("{}" if before == "{" else "}")
            yield from reader.take(_CLOSE)

    def calls_grammar(self, source: Source, tools: Sequence[Tool], parallel: bool) -> str:
        call = source.one_of([_invoke_grammar(source, tool) for tool in tools])
        return " ".join(
            [source.text(_OPEN + "\n"), repeated(call, "", parallel), source.text(_CLOSE)]
        )


def _opening(reader: Reader, element: str) -> Reading[str | None]:
    if not (yield from reader.take(f"<{element} name=")):
        return None
    name, mark = yield from reader.collect(">")
    return mark and name.strip("\"' ")


def _read_value(reader: Reader, parts: Parts, schema: Any) -> Reading[None]:
    if _is_bare(schema):
        parts.arguments('"')
        yield from reader.until(lambda text: parts.arguments(dumps(text)[1:-1]), "</parameter>")
        parts.arguments('"')
        return
    text, _ = yield from reader.collect("</parameter>")
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        value = text
    kinds = _kinds(schema)
    textual = "string" in kinds and kinds <= {"string", "null"}
    parts.arguments(dumps(text if textual and not isinstance(value, str | None) else value))


def _invoke_grammar(source: Source, tool: Tool) -> str:
    schema, known = tool.schema, _properties(tool)
    required = schema.get("required", [])
    odd = set(schema) - _NOTES - _SHARED - {"properties", "required", "additionalProperties"}
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        odd.add("required")
    if odd:
        raise invalid(
            "tools", f"cannot be enforced in this model's format with {excerpt(min(odd))}"
        )
    shared = {key: schema[key] for key in _SHARED if key in schema}
    rule = [source.text(f'<invoke name="{tool.name}">\n')]
    for key in dict.fromkeys([*known, *required]):
        own = known.get(key, {})
        closing = source.text("</parameter>")
        if not _is_bare(own):
            value = f"{source.json({'allOf': [own]} | shared)} {closing}"
        elif "enum" in own:
            value = f"""{source.one_of([source.text(t) or '""' for t in own["enum"]])} {closing}"""
        else:
            value = source.through("</parameter>")
        opening = source.text(f'<parameter name="{key}">')
        rule.append(f'({opening} {value} "\\n")' + "?" * (key not in required))
    return " ".join([*rule, source.text("</invoke>\n")])


def _properties(tool: Tool) -> dict[str, Any]:
    found = tool.schema.get("properties")
    return found if isinstance(found, dict) else {}


def _is_bare(schema: Any) -> bool:
    """Any string, or one of a list. Under a grammar all other values are JSON."""
    if not isinstance(schema, dict) or schema.get("type") != "string":
        return False
    listed = schema.get("enum", [""])
    texts = isinstance(listed, list) and listed and all(isinstance(t, str) for t in listed)
    return bool(texts) and set(schema) <= _NOTES | {"enum"}


def _kinds(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    if isinstance(options := schema.get("anyOf"), list):
        return {kind for option in options for kind in _kinds(option) or {"any"}}
    named = schema.get("type", [])
    return set(map(str, named if isinstance(named, list) else [named]))
