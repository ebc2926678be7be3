"""Chooses among the GGUF files of a folder or a repository, by their names."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from shardline_proto.checkpoint_files import GGUF_PART, gguf_parts

_TYPE = re.compile(r"(?:^|[-._])(I?Q\d\w*|TQ\d_\d|B?FP?16|FP?32|MXFP4\w*)$", re.IGNORECASE)
_BEST_TYPES = ("Q4_K_M", "Q4_0", "Q8_0")


def first_parts(names: Iterable[str]) -> list[str]:
    """Keeps unsplit files and the first parts of split ones, but no vision projectors."""
    return sorted(
        name
        for name in names
        if "mmproj" not in name.lower()
        and not PurePosixPath(name).name.startswith(".")
        and not ((part := GGUF_PART.fullmatch(name)) and int(part["number"]) != 1)
    )


def in_listing(names: Iterable[str]) -> list[str]:
    """Returns the GGUF models among these file names, each by its first part."""
    return first_parts(name for name in names if name.lower().endswith(".gguf"))


def matching(names: Collection[str], wanted: str) -> list[str]:
    """Returns the files whose path, name or type (such as Q4_K_M) is `wanted`, in any case."""
    wanted = wanted.lower()
    if exact := [n for n in first_parts(names) if n.lower() == wanted]:
        return exact
    if named := [n for n in first_parts(names) if PurePosixPath(n).name.lower() == wanted]:
        return named
    ending = re.compile(rf"(.*[-._])?{re.escape(wanted)}")
    return [name for name in in_listing(names) if ending.fullmatch(_stem(name).lower())]


def one_of_each(firsts: list[str], *available: Collection[str]) -> list[str]:
    """Keeps only one form of a file that exists both unsplit and split.

    It prefers the form whose parts are all in the earliest of `available`, then the unsplit one.
    """

    def sort_key(first: str) -> tuple[list[bool], int]:
        parts = gguf_parts(first)
        return [any(part not in names for part in parts) for names in available], len(parts)

    best: dict[str, str] = {}
    for first in sorted(firsts, key=sort_key):
        best.setdefault(_stem(first).lower(), first)
    # Files of one name and form, in two folders, may be two models, so both stay.
    return sorted(n for n in firsts if sort_key(n) == sort_key(best[_stem(n).lower()]))


def advice(repo: str, names: Iterable[str]) -> str:
    """Returns the part of an error message that says how to pick one of the GGUF files."""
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
