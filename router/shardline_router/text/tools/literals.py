"""Calls whose arguments are literals, but not JSON: Python's, or Gemma's with quotes of its own."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from shardline_router.core.request import Tool
from shardline_router.text.grammar_builder import dumps
from shardline_router.text.tools.arguments import Schema
from shardline_router.text.tools.mark_grammar import MarkGrammar
from shardline_router.text.tools.marked import Shape
from shardline_router.text.tools.parts import ReplyParts
from shardline_router.text.tools.reader import Parser, Sink, TextReader

CONSTANTS = {"True": "true", "False": "false", "None": "null"}
CONSTANTS |= {word: word for word in CONSTANTS.values()}
BARE_KEY = r"/[a-zA-Z_][a-zA-Z0-9_]{0,63}/"
_CLOSERS = {"{": "}", "[": "]", "(": "]"}  # in JSON
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "/": "/"}
_ESCAPES |= {character: character for character in "\\'\""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_WORD, _HEX = re.compile(r"""[^\s,:=()\[\]{}<'"]*"""), re.compile(r"[0-9a-fA-F]*")
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_MAX_DEPTH = 8  # The grammar has deeper values in JSON, which the parser also reads.
_Rules: TypeAlias = dict[int | str, tuple[Schema, str]]  # by a schema's identity, or its `$ref`


def read_literal(
    reader: TextReader, sink: Sink, quote: str = "'", call: bool = False
) -> Parser[bool]:
    """Passes on one literal as JSON, and returns whether it was whole.

    With `call`, the literal is a list of keyword arguments, and becomes an object.
    """
    closers: list[str] = []
    comma = ""  # It waits for the next value, as JSON allows none at the end.
    assigned = False  # whether a value is next, and not a key
    while character := (yield from reader.next_character()):
        own_quote = len(quote) > 1 and (yield from reader.take(quote))
        if not own_quote and character == "<":
            break
        if not own_quote and character in ",:=":
            yield from reader.take(character)
            comma, assigned = ", " * (character == ","), character != ","
            sink(": " * (character != ","))
            continue
        if not own_quote and character in ")]}":
            if not closers:
                break
            yield from reader.take(character)
            sink(closers.pop())
        elif own_quote:
            sink(comma + '"')
            if (yield from reader.until(lambda text: sink(dumps(text)[1:-1]), quote)):
                sink('"')
        elif character in _CLOSERS:
            yield from reader.take(character)
            closers.append("}" if call and not closers else _CLOSERS[character])
            sink(comma + {"}": "{", "]": "["}[closers[-1]])
            comma = ""
            continue
        elif character in "'\"":
            yield from reader.take(character)
            sink(comma + '"')
            is_keyword = call and len(closers) == 1 and not assigned
            yield from _read_string(reader, sink, character, ",:)]}" + "=" * is_keyword)
        else:
            word = yield from reader.word(_WORD)
            is_key = bool(closers) and (yield from reader.next_character()) in (":", "=")
            value = None if is_key else word if NUMBER.fullmatch(word) else CONSTANTS.get(word)
            sink(comma + (value or dumps(word)))
        comma = ""
        if not closers:
            return True
    return False


def _read_string(reader: TextReader, sink: Sink, quote: str, followers: str) -> Parser[None]:
    def send(text: str) -> None:
        sink(dumps(text)[1:-1])

    while found := (yield from reader.until(send, quote, "\\")):
        if found == quote:
            # Some templates do not escape quotes, so their models do not either.
            if (yield from reader.next_character()) in followers:
                sink('"')
                return
            send(quote)
            continue
        while len(reader.unread) < 9 and not reader.ended:  # the longest escape
            yield
        letter = reader.unread[:1]
        digits = reader.unread[1 : 1 + _HEX_DIGITS.get(letter, 0)]
        if letter in _ESCAPES:
            send(_ESCAPES[reader.advance(1)])
        elif digits and _HEX.fullmatch(digits) and (code := int(digits, 16)) <= 0x10FFFF:
            reader.advance(1 + len(digits))
            # Half of a surrogate pair is no character, but JSON can escape it.
            sink(f"\\u{code:04x}") if 0xD800 <= code <= 0xDFFF else send(chr(code))
        else:
            send("\\")


@dataclass(frozen=True)
class Literals(Shape):
    """`NAME(key='text', other=[1, 2])`, or `NAME{key:<|"|>text<|"|>,other:[1,2]}`."""

    kind = "literals"
    brackets: str = "()"
    assign: str = "="
    comma: str = ", "
    quote: str = '"'
    sorts_keys: bool = False

    @property
    def _is_python(self) -> bool:
        return len(self.quote) == 1

    def read(
        self, reader: TextReader, parts: ReplyParts, tools: Sequence[Tool], any_name: bool
    ) -> Parser[bool]:
        name = yield from reader.word()
        known = any(tool.name == name for tool in tools)
        if not (name and (known or any_name) and (yield from reader.peek(self.brackets[0]))):
            return False
        parts.call(name)
        yield from read_literal(reader, parts.arguments, self.quote, call=True)
        return True

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        entries = (f"{key}{self.assign}{self._literal(value)}" for key, value in arguments.items())
        return f"{name}{self.brackets[0]}{self.comma.join(entries)}{self.brackets[1]}"

    def _literal(self, value: Any) -> str:
        if self._is_python:
            return dumps(value) if isinstance(value, str) else repr(value)
        if isinstance(value, dict):
            return self.write("", value)
        if isinstance(value, list):
            return f"[{self.comma.join(map(self._literal, value))}]"
        return f"{self.quote}{value}{self.quote}" if isinstance(value, str) else dumps(value)

    def grammar(self, builder: MarkGrammar, tool: Tool) -> str:
        rules: _Rules = {}
        options = [
            self._object(builder, option, rules, 0, tool.name)
            for option in Schema(builder.normalize(tool.schema)).plain_objects()
        ]
        return builder.one_of(options)

    def _object(
        self,
        builder: MarkGrammar,
        schema: Schema,
        rules: _Rules,
        depth: int,
        name: str = "",
    ) -> str:
        """The call's own arguments if it has a `name`, or else a nested object."""
        quoted = self._is_python and not name
        (open, close), assign = ("{}", ": ") if quoted else (self.brackets, self.assign)
        comma = builder.text(self.comma)
        entries = {}
        for key, value, required in schema.properties(self.sorts_keys):
            spellings = (
                self._spellings(key) if quoted or not (key and _WORD.fullmatch(key)) else [key]
            )
            keys = builder.one_of([builder.text(text + assign) for text in spellings])
            entries[f"{keys} {self._value(builder, value, rules, depth)}"] = required
        inside = builder.in_order(entries, comma)
        if not entries and not (others := schema.part("additionalProperties")).impossible:
            key = f"/'{BARE_KEY[1:-1]}'/" if quoted else BARE_KEY
            entry = f"{key} {builder.text(assign)} {self._value(builder, others, rules, depth)}"
            inside = f"({builder.separated(entry, comma)})?"
        return f"{builder.text(name + open)} {inside} {builder.text(close)}"

    def _spellings(self, text: str) -> list[str]:
        if not re.fullmatch(r"""[^'"<\\\n]*""", text):
            return [dumps(text)]
        return [quote + text + quote for quote in ("'\"" if self._is_python else [self.quote])]

    def _value(self, builder: MarkGrammar, schema: Schema, rules: _Rules, depth: int) -> str:
        """`rules` has the definitions that are done, so that each is written only once."""
        if (reference := schema.keywords.get("$ref", "")) in rules:
            return rules[reference][1]
        options = []
        for option in schema.options():
            if option.impossible:
                continue
            if id(option.keywords) not in rules:
                rule = builder.one_of([self._option(builder, option, rules, depth + 1)])
                rules[id(option.keywords)] = option, rule
            options.append(rules[id(option.keywords)][1])
        rule = builder.one_of(options) if options else builder.json(schema.alone)
        if reference:
            rules[reference] = schema, rule
        return rule

    def _option(self, builder: MarkGrammar, schema: Schema, rules: _Rules, depth: int) -> str:
        if schema.type in ("boolean", "null") and not schema.restrictions:
            return '"null" | "None"' if schema.type == "null" else "/[Tt]rue|[Ff]alse/"
        if schema.string_choices:
            written = [text for choice in schema.string_choices for text in self._spellings(choice)]
            return " | ".join(map(builder.text, written))
        if schema.is_any_string and not self._is_python:
            return self._any_string(builder)
        if schema.is_any_string or not schema.keywords:
            return f"{self._any_string(builder)} | {builder.json(schema.alone)}"
        if depth < _MAX_DEPTH and schema.type == "array" and schema.restrictions <= {"items"}:
            item = self._value(builder, schema.part("items"), rules, depth)
            return f'"[" ({builder.separated(item, builder.text(self.comma))})? "]"'
        if depth < _MAX_DEPTH and schema.is_plain_object:
            return self._object(builder, schema, rules, depth)
        return builder.json(schema.alone)

    def _any_string(self, builder: MarkGrammar) -> str:
        if self._is_python:
            return r"""/'([^'\\]|\\['"\\nrt])*'/"""
        return f"{builder.text(self.quote)} {builder.through(self.quote)}"
