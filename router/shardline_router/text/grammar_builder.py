"""Builds the source of an llguidance grammar."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from shardline_router.core.errors import invalid
from shardline_router.core.limits import MAX_GRAMMAR_CHARACTERS
from shardline_router.core.request import Constraint
from shardline_router.text.json_schema import normalize
from shardline_router.text.schema.work import Work

# White space is limited, because a model can otherwise spend its whole reply on it.
_JSON_STYLE = {"whitespace_pattern": r"(\x20|\x0A{1,2}[\x20\x09]{0,32})"}

# With forcing, each mask would tokenize all the text that must come next, which has no bound.
_OPTIONS = '%llguidance {"no_forcing": true}'


class GrammarBuilder:
    """Collects the rules of one grammar.

    Each method returns an expression in llguidance's Lark dialect. Join expressions with spaces to
    put them in sequence, and pass the whole to `finish`.
    """

    def __init__(self, special: Mapping[str, int]) -> None:
        """`special` has the ids of delimiters that are special tokens, which no text can match."""
        self._special = special
        self._rules: list[str] = []
        self._subgrammars: list[str] = []
        self._size = 0
        self._schema_work = Work()

    def text(self, text: str) -> str:
        """Matches exactly this text."""
        delimiters = "|".join(map(re.escape, self._special)) or "(?!)"
        return " ".join(
            f"<[{self._special[part]}]>" if part in self._special else _literal(part)
            for part in re.split(f"({delimiters})", text)
            if part
        )

    def one_of(self, expressions: list[str]) -> str:
        return self._rule(" | ".join(expressions))

    def normalize(self, schema: Mapping[str, Any]) -> dict[str, Any]:
        """Like `json_schema.normalize`, with one limit on the work for all of the grammar."""
        return normalize(schema, self._schema_work)

    def json(self, schema: Mapping[str, Any]) -> str:
        return self._subgrammar(json_schema={"x-guidance": _JSON_STYLE, **self.normalize(schema)})

    def constraint(self, constraint: Constraint) -> str:
        kind, value = constraint
        if kind == "json_schema":
            return self.json(value)
        if kind == "grammar":
            return self._subgrammar(lark_or_gbnf=value)
        if kind == "regex":
            return self._subgrammar(lark_grammar=f"start: /{regex_to_lark(value, 'd') or '(?:)'}/")
        if not value:
            raise invalid("constraint", "needs at least one choice")
        return self._subgrammar(lark_grammar="start: ANY\nANY: " + " | ".join(map(_literal, value)))

    def finish(self, start: str) -> str:
        """Returns the whole grammar as JSON, with `start` as its start rule."""
        rules = "\n".join([_OPTIONS, f"start: {start}", *self._rules])
        grammars = ", ".join([self._serialize(lark_grammar=rules), *self._subgrammars])
        return f'{{"grammars": [{grammars}]}}'

    def _serialize(self, **grammar: Any) -> str:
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

    def _subgrammar(self, **grammar: Any) -> str:
        name = f"part{len(self._subgrammars)}"
        self._subgrammars.append(self._serialize(name=name, **grammar))
        return f"@{name}"


def dumps(value: Any) -> str:
    """Writes JSON as models do, without escaping the characters beyond ASCII."""
    return json.dumps(value, ensure_ascii=False)


def _literal(text: str) -> str:
    return dumps(text).replace("\x7f", "\\u007f")
