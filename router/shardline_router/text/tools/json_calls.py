"""The shapes of calls whose arguments are JSON."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardline_router.core.request import Tool
from shardline_router.text.grammar_builder import dumps
from shardline_router.text.tools.mark_grammar import MarkGrammar
from shardline_router.text.tools.marked import Shape
from shardline_router.text.tools.parts import ReplyParts
from shardline_router.text.tools.reader import Parser, TextReader, parse_json

_NO_BRACE = re.compile(r"[^{\s]*")


@dataclass(frozen=True)
class JsonObject(Shape):
    """`{"name": NAME, "arguments": {...}}` with any keys, or `{NAME: {...}}`."""

    kind = "json"
    before_name: str = '{"name": "'
    after_name: str = '", "arguments": '
    after_arguments: str = "}"

    @property
    def stands_alone(self) -> bool:
        return bool(_keys(self.before_name))

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{self.before_name}{name}{self.after_name}{dumps(arguments)}{self.after_arguments}"

    def grammar(self, builder: MarkGrammar, tool: Tool) -> str:
        opening = builder.mark(self.before_name + tool.name + self.after_name)
        return f"{opening} {builder.json(tool.schema)} {builder.mark(self.after_arguments)}"

    def read(
        self, reader: TextReader, parts: ReplyParts, tools: Sequence[Tool], any_name: bool
    ) -> Parser[bool]:
        """Also reads a list of calls, which models write in more ways than their templates do."""
        listed, called = (yield from reader.take("[")), False
        while (yield from self._read_object(reader, parts, tools, any_name)):
            called = True
            reader.remember()
            if not (yield from reader.take(",")):
                yield from reader.take(";")
        if called:
            reader.rewind()
            if listed:
                yield from reader.take("]")
        return called

    def _read_object(
        self, reader: TextReader, parts: ReplyParts, tools: Sequence[Tool], any_name: bool
    ) -> Parser[bool]:
        """Arguments that come after the name are streamed. Those before it wait for the end."""
        keys_before, keys_after = _keys(self.before_name), _keys(self.after_name)
        name_keys = {"name", *keys_before[-1:]}
        argument_keys = {"arguments", "parameters", *keys_after[-1:]}
        known_keys = {"type", "id", *name_keys, *argument_keys, *keys_before, *keys_after}

        def begin(name: Any) -> bool:
            if not (name and isinstance(name, str)):
                return False
            if found := any_name or any(tool.name == name for tool in tools):
                parts.call(name)
            return found

        begun, arguments = False, "{}"
        more = yield from reader.take("{")
        while more:
            key = parse_json((yield from reader.json_source()))
            if not (isinstance(key, str) and (yield from reader.take(":"))):
                break
            if not (begun or keys_before or key in name_keys):  # The name is the key.
                begun, key = begin(key), "arguments"
            if not (begun or key in known_keys):
                break
            if key in argument_keys and begun and arguments and (yield from reader.peek("{")):
                yield from reader.json_text(parts.arguments)
                arguments = ""
            else:
                value = parse_json(source := (yield from reader.json_source()))
                if key in name_keys and not begun:
                    if not (begun := begin(value)):
                        return False
                elif key in argument_keys and arguments and (value or source[:1] == "{"):
                    arguments = value if isinstance(value, str) else source
            more = yield from reader.take(",")
        if begun and ((yield from reader.take("}")) or not reader.cut_short):
            parts.arguments(arguments)
        return begun


def _keys(mark: str) -> list[str]:
    return re.findall(r'"(\w+)"\s*:', mark)


@dataclass(frozen=True)
class JsonArguments(Shape):
    """A bare name, a mark, and the arguments: `NAME[ARGS]{...}`."""

    kind = "json"
    after_name: str

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{name}{self.after_name}{dumps(arguments)}"

    def grammar(self, builder: MarkGrammar, tool: Tool) -> str:
        return f"{builder.mark(tool.name + self.after_name)} {builder.json(tool.schema)}"

    def read(
        self, reader: TextReader, parts: ReplyParts, tools: Sequence[Tool], any_name: bool
    ) -> Parser[bool]:
        if (yield from reader.next_character()) in ("[", "{"):  # as Mistral's older models write
            return (yield from JsonObject().read(reader, parts, tools, any_name))
        name = yield from reader.word()
        known = any(tool.name == name for tool in tools)
        marked = yield from reader.take(self.after_name)
        if known and not marked:  # The model's mark differs a little from its template's.
            yield from reader.word(_NO_BRACE)
        if not (name and (known or (any_name and marked)) and (yield from reader.peek("{"))):
            return False
        parts.call(name)
        yield from reader.json_text(parts.arguments)
        return True
