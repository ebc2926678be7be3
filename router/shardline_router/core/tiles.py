"""An image as the scheduler and the shards see it: tiles, each at some positions of a prompt."""

import hmac
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

_SECRET = secrets.token_bytes(32)


@dataclass(frozen=True, eq=False)
class Tile:
    """A picture at the size that the vision tower takes. It becomes `rows * columns` tokens."""

    digest: bytes  # stands for its size and its pixels, in any router
    width: int
    height: int
    rows: int
    columns: int
    rgb: bytes = field(repr=False)

    @cached_property
    def id(self) -> int:
        """Shards know a tile by these 64 bits. With a secret in them, no caller can aim for a
        match."""
        return int.from_bytes(hmac.digest(_SECRET, self.digest, "sha256")[:8])

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns


class TileSpan(NamedTuple):
    start: int
    end: int
    tile: Tile


def spans_between(spans: Sequence[TileSpan], start: int, end: int) -> Sequence[TileSpan]:
    """Those of a prompt's spans that begin before `end` and reach past `start`."""
    first = bisect_right(spans, start, key=attrgetter("end"))
    return spans[first : bisect_left(spans, end, key=attrgetter("start"))]


def span_across(spans: Sequence[TileSpan], position: int) -> TileSpan | None:
    """The span that a cut before `position` would split."""
    return next(iter(spans_between(spans, position, position)), None)
