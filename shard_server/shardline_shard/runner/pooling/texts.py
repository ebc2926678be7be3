"""A pooling step's texts, and how they are divided into passes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardline_proto import shard_pb2 as pb

Ints: TypeAlias = NDArray[np.int32]
MAX_TEXTS_PER_PASS = 256


@dataclass(frozen=True)
class Texts:
    """Whole texts, one after the other. A row is a token."""

    tokens: Ints
    # The others have an entry for each text.
    lengths: Ints
    second_segments: Ints  # the position from which the token type is 1
    skipped: Ints  # how many leading tokens the pooling leaves out

    @classmethod
    def of(cls, step: pb.PoolStep, max_length: int) -> "Texts":
        def ints(values: Sequence[int]) -> Ints:
            return np.array(values[:], np.int32)

        tokens, lengths = np.frombuffer(step.tokens, "<i4"), ints(step.lengths)
        # The kernels trust the rows that they are given.
        if lengths.sum() != len(tokens) or not ((lengths > 0) & (lengths <= max_length)).all():
            raise ValueError(f"a pooling step needs texts of 1 to {max_length} tokens")
        second_segments = ints(step.second_segments) if step.second_segments else lengths
        skipped = ints(step.skipped) if step.skipped else np.zeros_like(lengths)
        # A text that is all prompt keeps its last token, as there must be something to pool.
        return cls(tokens, lengths, second_segments, np.minimum(skipped, lengths - 1))

    @cached_property
    def starts(self) -> Ints:
        """The first row of each text."""
        starts: Ints = self.lengths.cumsum(dtype=np.int32) - self.lengths
        return starts

    @cached_property
    def positions(self) -> Ints:
        return np.arange(len(self.tokens), dtype=np.int32) - self.by_row(self.starts)

    def by_row(self, values: Ints) -> Ints:
        """From an entry for each text to one for each row."""
        return values.repeat(self.lengths, axis=0)

    def passes(self, max_rows: int) -> Iterator["Texts"]:
        """Runs of texts with at most `max_rows` tokens. A longer text comes alone."""
        first, ends = 0, self.starts + self.lengths
        while first < len(ends):
            start = self.starts[first]
            fitting = int(ends.searchsorted(start + max_rows, side="right"))
            end = min(max(fitting, first + 1), first + MAX_TEXTS_PER_PASS)
            yield Texts(
                self.tokens[start : ends[end - 1]], self.lengths[first:end],
                self.second_segments[first:end], self.skipped[first:end],
            )  # fmt: skip
            first = end
