"""A mark is the fixed text that a model writes around a name, a value or its reasoning.

Marks are compared in atoms, so that two different tags never share half of their text.
"""

import re
from collections.abc import Sequence

HOLE = "\0"  # In a mark, this stands for a call's id or number.

_TAG = r"<[^<>\s\0]+>|\[/?[A-Z][A-Z_ ]+\]"
_ATOM = re.compile(rf"{_TAG}|\s+|\w+|.", re.DOTALL)


def atoms(mark: str) -> list[str]:
    return _ATOM.findall(mark)


def tags(mark: str) -> list[str]:
    """The atoms such as `<tool_call>` and `[ARGS]`."""
    return re.findall(_TAG, mark)


def common_prefix(one: str, other: str) -> str:
    return "".join(_common(atoms(one), atoms(other)))


def common_suffix(one: str, other: str) -> str:
    return "".join(reversed(_common(atoms(one)[::-1], atoms(other)[::-1])))


def _common(one: Sequence[str], other: Sequence[str]) -> Sequence[str]:
    pairs = enumerate(zip(one, other, strict=False))
    return one[: next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))]


def head(mark: str) -> str:
    """What a parser searches free text for: the mark's first tag, or else its first word."""
    found = re.match(rf"{_TAG}|[^\s\0]+", mark.lstrip())
    return found[0] if found else ""
