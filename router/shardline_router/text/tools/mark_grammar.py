"""Adds to the grammar builder what formats with marks need."""

import re
from collections.abc import Iterable, Sequence

from llguidance import regex_to_lark

from shardline_router.text.grammar_builder import GrammarBuilder
from shardline_router.text.tools.marks import HOLE

_ANY = "(?s:.*)"


def literal_pattern(text: str) -> str:
    return regex_to_lark(re.escape(text))


class MarkGrammar(GrammarBuilder):
    """llguidance's lexer never backtracks, and no regex matches a special token. The methods that
    match free text work around both."""

    def mark(self, mark: str) -> str:
        return " /[a-zA-Z0-9]{1,9}/ ".join(map(self.text, mark.split(HOLE))) or '""'

    def is_special(self, text: str) -> bool:
        return text in self._special

    def any_text(self, without: Iterable[str] = (), not_starting: Iterable[str] = ()) -> str:
        """Matches text that has none of the marks, and starts with none of the patterns."""
        return self._terminal(f"/{_ANY}/", without, not_starting)

    def through(self, mark: str, not_starting: Iterable[str] = ()) -> str:
        """Matches any text, up to and including the first occurrence of the mark."""
        starts = [at for token in self._special if (at := mark.find(token)) >= 0]
        if not starts:
            reaching = self._terminal(f"/{_ANY}{literal_pattern(mark)}/", (), not_starting)
            return self._rule(reaching, "[lazy]")
        plain, rest = mark[: min(starts)], mark[min(starts) :]
        # The text must not spell the mark, or the parser would take it for the special token.
        text = self._terminal(f"/{_ANY}{literal_pattern(plain)}/", [mark], not_starting)
        return f"{text} {self.text(rest)}"

    def separated(self, item: str, between: str) -> str:
        item = self.one_of([item])
        return f"{item} ({between} {item})*"

    def in_order(self, entries: dict[str, bool], between: str) -> str:
        """Matches the entries in their order. Each maps to whether it is required."""
        first, rest = '""', '""'  # the entries from here on: at the start, and after another
        for entry, required in reversed(entries.items()):
            taken = self.one_of([f"{entry} {rest}"])
            first = self.one_of([taken] if required else [taken, first])
            later = f"{between} {taken}"
            rest = self.one_of([later] if required else [later, rest])
        return first

    def _terminal(self, body: str, without: Iterable[str], not_starting: Iterable[str]) -> str:
        refused: Sequence[str] = [*(_ANY + literal_pattern(m) for m in without), *not_starting]
        name = f"TEXT{len(self._rules)}"
        self._rules.append(f"{name}: {body}" + "".join(f" & ~/{p}{_ANY}/" for p in refused))
        return name
