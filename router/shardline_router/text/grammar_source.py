"""Writes llguidance's grammars. Each method gives an expression in its Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from shardline_router.core.errors import invalid
from shardline_router.core.limits import MAX_GRAMMAR_CHARACTERS
from shardline_router.core.request import Constraint

# Bounded, or a model can spend its whole reply on white space.
_JSON_STYLE = {"whitespace_pattern": r"(\x20|\x0A{1,2}[\x20\x09]{0,32})"}

# Or each mask would tokenize all the text that the grammar forces next, which has no bound.
_OPTIONS = '%llguidance {"no_forcing": true}'


class Source:
    def __init__(self, special: Mapping[str, int]) -> None:
        """`special` has the marks that are special tokens, which no text matches."""
        self._special = special
        self._rules: list[str] = []
        self._parts: list[str] = []
        self._size = 0

    def text(self, text: str) -> str:
        marks = "|".join(map(re.escape, self._special)) or "(?!)"
        return " ".join(
            f"<[{self._special[part]}]>" if part in self._special else _literal(part)
            for part in re.split(f"({marks})", text)
            if part
        )

    def through(self, mark: str) -> str:
        """Any text, and then this mark."""
        reaching = "(?s:.*)" + regex_to_lark(re.escape(mark))
        if mark in self._special:
            # Not spelled out in the text either, where a parser would take it for the token.
            name = f"TEXT{len(self._rules)}"
            self._rules.append(f"{name}: /(?s:.*)/ & ~/{reaching}(?s:.*)/")
            return f"{name} {self.text(mark)}"
        return self._rule(f"/{reaching}/", "[lazy]")

    def one_of(self, expressions: list[str]) -> str:
        return self._rule(" | ".join(expressions))

    def json(self, schema: Mapping[str, Any]) -> str:
        return self._part(json_schema={"x-guidance": _JSON_STYLE, **schema})

    def constraint(self, constraint: Constraint) -> str:
        kind, value = constraint
        if kind == "json_schema":
            return self.json(value)
        if kind == "grammar":
            return self._part(lark_or_gbnf=value)
        if kind == "regex":
            return self._part(lark_grammar=f"start: /{regex_to_lark(value, 'd') or '(?:)'}/")
        if not value:
            raise invalid("constraint", "needs at least one choice")
        return self._part(lark_grammar="start: ANY\nANY: " + " | ".join(map(_literal, value)))

    def finish(self, start: str) -> str:
        rules = "\n".join([_OPTIONS, f"start: {start}", *self._rules])
        return f'{{"grammars": [{", ".join([self._counted(lark_grammar=rules), *self._parts])}]}}'

    def _counted(self, **grammar: Any) -> str:
        text = dumps(grammar)
        self._size += len(text)
        if self._size > MAX_GRAMMAR_CHARACTERS:
            raise invalid(
                "constraint",
                f"makes too long a grammar; the limit is {MAX_GRAMMAR_CHARACTERS} characters",
            )
        return text

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _part(self, **grammar: Any) -> str:
        name = f"part{len(self._parts)}"
        self._parts.append(self._counted(name=name, **grammar))
        return f"@{name}"


def dumps(value: Any) -> str:
    """JSON as models write it, with only ASCII's own escapes."""
    return json.dumps(value, ensure_ascii=False)


def _literal(text: str) -> str:
    return dumps(text).replace("\x7f", "\\u007f")
