"""Calls with a tag around each argument, whose strings have no quotes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardline_router.core.errors import excerpt, invalid
from shardline_router.core.request import Tool
from shardline_router.text.grammar_builder import dumps
from shardline_router.text.tools.arguments import Schema
from shardline_router.text.tools.literals import BARE_KEY, CONSTANTS, NUMBER, read_literal
from shardline_router.text.tools.mark_grammar import MarkGrammar
from shardline_router.text.tools.marked import Shape
from shardline_router.text.tools.parts import ReplyParts
from shardline_router.text.tools.reader import Parser, Sink, TextReader, parse_json

_KEY = re.compile(r'[^<>"\n]*')
_WORDS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}
_TYPES = {bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_INVALID = object()


@dataclass(frozen=True)
class Tagged(Shape):
    """A name and `after_name`; then for each argument `before_key`, its key, `before_value`, its
    value and `after_value`."""

    kind = "tagged"
    after_name: str
    before_key: str
    before_value: str
    after_value: str
    before_json: str | None = None  # replaces `before_value` where the value is not a string

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        text = name + self.after_name
        for key, value in arguments.items():
            is_text = isinstance(value, str)
            written = self.before_value + value if is_text else self._json_mark + dumps(value)
            text += f"{self.before_key}{key}{written}{self.after_value}"
        return text

    @property
    def _json_mark(self) -> str:
        return self.before_json or self.before_value

    def read(
        self, reader: TextReader, parts: ReplyParts, tools: Sequence[Tool], any_name: bool
    ) -> Parser[bool]:
        name = yield from reader.word()
        tool = next((tool for tool in tools if tool.name == name), None)
        if not (name and (tool or any_name) and (yield from reader.take(self.after_name))):
            return False
        if (yield from reader.next_character()) not in ("<", "", self.before_key.strip()[:1]):
            return False
        parts.call(name)
        schema, before = Schema(tool and tool.schema), "{"
        while (yield from reader.take(self.before_key)):
            key = (yield from reader.word(_KEY)).strip()
            says_json = bool(self.before_json) and (yield from reader.take(self._json_mark))
            if not (says_json or (yield from reader.take(self.before_value))):
                break
            yield from reader.take_exactly(self.before_value[len(self.before_value.rstrip()) :])
            parts.arguments(f"{before}{dumps(key)}: ")
            before = ", "
            if self.before_json:  # The model says which it writes: any JSON, or text.
                value = Schema({"not": False} if says_json else {"type": "string"})
            else:
                value = schema.value_of(key)
            yield from self._read_value(reader, parts.arguments, value.options())
        if (yield from reader.next_character()) or not reader.cut_short:
            parts.arguments("{}" if before == "{" else "}")
        return True

    def _read_value(self, reader: TextReader, sink: Sink, options: list[Schema]) -> Parser[None]:
        """A value's type comes from its schema. One that can only be a string is streamed."""
        only_text = all(option.type == "string" for option in options)
        if only_text and not (_is_quoted(options) and (yield from reader.peek('"'))):
            sink('"')
            closed = yield from self._read_text(reader, lambda text: sink(dumps(text)[1:-1]))
            sink('"' * (closed or not reader.cut_short))
            return
        pieces: list[str] = []
        if _reads_json(options) and (yield from reader.next_character()) in ('"', "{", "["):
            pieces.append((yield from self._read_json(reader)))
        yield from self._read_text(reader, pieces.append)
        sink(_typed("".join(pieces), options))

    def _read_json(self, reader: TextReader) -> Parser[str]:
        """Reads JSON whole, as its strings may have the closing tag. Anything else is left."""
        read = yield from reader.json_source()
        if (yield from reader.peek(self.after_value)):
            return read
        reader.unread = read + reader.unread
        return ""

    def _read_text(self, reader: TextReader, sink: Sink) -> Parser[bool]:
        closing = self.after_value.strip()
        while found := (yield from reader.until(sink, self.after_value.rstrip(), closing)):
            # A text may quote the closing tag. The real one has another tag after it.
            if (yield from reader.next_character()) in ("<", "", self.before_key.strip()[:1]):
                return True
            sink(found)
        return False

    def grammar(self, builder: MarkGrammar, tool: Tool) -> str:
        options, given = [], Schema(tool.schema)
        for schema in Schema(builder.normalize(tool.schema)).plain_objects():
            entries = [
                f"({self._key(builder, key)} {self._value(builder, value, given.value_of(key))})"
                + "?" * (not required)
                for key, value, required in schema.properties(sort=False)
            ]
            if not entries and not (others := schema.part("additionalProperties")).impossible:
                key = f"{builder.text(self.before_key)} {BARE_KEY}"
                entries = [f"({key} {self._value(builder, others, others)})*"]
            options.append(" ".join([builder.mark(tool.name + self.after_name), *entries]))
        return builder.one_of(options)

    def _key(self, builder: MarkGrammar, key: str) -> str:
        if not _KEY.fullmatch(key) or key != key.strip():
            raise invalid(
                "tools", f"cannot be enforced in this model's format with the key {excerpt(key)}"
            )
        return builder.text(self.before_key + key)

    def _value(self, builder: MarkGrammar, schema: Schema, given: Schema) -> str:
        """`given` is the value's schema as the parser sees it, which is not normalized."""
        options, after = schema.options(), self.after_value
        as_text, as_json = builder.text(self.before_value), builder.text(self._json_mark)
        rules = []
        if not schema.keywords or any(option.is_any_string for option in options):
            trailing = builder.text(after[len(after.rstrip()) :])
            rules.append(f"{as_text} {builder.through(after.strip())} {trailing}")
        if not schema.keywords and not self.before_json:
            return rules[0]
        seen = given.options()
        misread = _is_quoted(seen) and any(option.type != "string" for option in seen)
        if _is_quoted(options) or (misread and given.keywords and not self.before_json):
            whole = f"{as_json} {builder.json(schema.alone)} {builder.text(after)}"
            return whole if schema.keywords else builder.one_of([*rules, whole])
        for option in options:
            rules += [f"{as_text} {builder.text(text + after)}" for text in option.string_choices]
            words = _WORDS.get(option.type or "", ())
            rules += [f"{as_json} {builder.text(word + after)}" for word in words]
        return builder.one_of(rules)


def _is_quoted(options: list[Schema]) -> bool:
    """Whether the grammar has the value as JSON. Bare text could not be held to this schema."""
    return not all(
        option.is_any_string
        or option.string_choices
        or (option.type in _WORDS and not option.restrictions)
        for option in options
    )


def _reads_json(options: list[Schema]) -> bool:
    """A value with no schema is bare text in the grammar, so a quote in it opens no string."""
    return _is_quoted(options) and any(option.keywords for option in options)


def _typed(text: str, options: list[Schema]) -> str:
    """The JSON that bare text stands for. It stays a string unless the schema has another use.

    Numbers keep their digits, as a float or an int cannot hold them all.
    """
    if any(text in option.string_choices for option in options):
        return dumps(text)
    source = CONSTANTS.get(text.strip(), text.strip())
    value = 0 if NUMBER.fullmatch(source) else parse_json(source, _INVALID)
    if value is _INVALID:
        value = parse_json(source := _python_literal(source), _INVALID)
    if value is _INVALID:
        return dumps(text)
    types = {{"integer": "number"}.get(option.type or "", option.type) for option in options}
    if isinstance(value, str):
        fits = _reads_json(options)
    else:
        fits = None in types or "string" not in types or _TYPES.get(type(value), "null") in types
    return source if fits else dumps(text)


def _python_literal(text: str) -> str:
    """Some templates print lists and dictionaries as Python does. This makes JSON of one."""
    reader, pieces = TextReader(text), list[str]()
    if text.startswith(("[", "{")):
        next(read_literal(reader, pieces.append), None)
    return "" if reader.unread else "".join(pieces)
