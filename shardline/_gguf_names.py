"""Choosing among the GGUF files of a folder or a repository, by their names."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from shardline_proto.checkpoint_files import GGUF_PART, gguf_parts

_TYPE = re.compile(r"(?:^|[-._])(I?Q\d\w*|TQ\d_\d|B?FP?16|FP?32|MXFP4\w*)$", re.IGNORECASE)
_BEST_TYPES = ("Q4_K_M", "Q4_0", "Q8_0")


def first_parts(names: Iterable[str]) -> list[str]:
    """Whole files and first parts, without the projectors that read images."""
    return sorted(
        name
        for name in names
        if "mmproj" not in name.lower()
        and not PurePosixPath(name).name.startswith(".")
        and not ((part := GGUF_PART.fullmatch(name)) and int(part["number"]) != 1)
    )


def in_listing(names: Iterable[str]) -> list[str]:
    return first_parts(name for name in names if name.lower().endswith(".gguf"))


def matching(names: Collection[str], wanted: str) -> list[str]:
    """`wanted` is a file's path or name, or the type that it ends in, in any letter case."""
    wanted = wanted.lower()
    if exact := [n for n in first_parts(names) if n.lower() == wanted]:
        return exact
    if named := [n for n in first_parts(names) if PurePosixPath(n).name.lower() == wanted]:
        return named
    ending = re.compile(rf"(.*[-._])?{re.escape(wanted)}")
    return [name for name in in_listing(names) if ending.fullmatch(_stem(name).lower())]


def one_of_each(firsts: list[str], *available: Collection[str]) -> list[str]:
    """Of a file that is there both whole and split, only one form.

    That is the one whose parts are all in the earliest of `available`, and then the whole one."""

    def preference(first: str) -> tuple[list[bool], int]:
        parts = gguf_parts(first)
        return [any(part not in names for part in parts) for names in available], len(parts)

    best: dict[str, str] = {}
    for first in sorted(firsts, key=preference):
        best.setdefault(_stem(first).lower(), first)
    # Files of one name and form, in two folders, may be two models, so both stay.
    return sorted(n for n in firsts if preference(n) == preference(best[_stem(n).lower()]))


def advice(repo: str, names: Iterable[str]) -> str:
    """How to name one of a repository's GGUF files."""
    choices = sorted(
        {
            match[1].upper() if (match := _TYPE.search(_stem(name))) else PurePosixPath(name).name
            for name in in_listing(names)
        }
    )
    best = next((kind for kind in _BEST_TYPES if kind in choices), choices[0])
    return f"name one, as in {repo}:{best}" + f" (it has {', '.join(choices)})" * (len(choices) > 1)


def _stem(name: str) -> str:
    name = PurePosixPath(name).name
    if part := GGUF_PART.fullmatch(name):
        return part["stem"]
    return name[: -len(".gguf")] if name.lower().endswith(".gguf") else name
