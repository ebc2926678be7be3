from collections.abc import Iterator
from typing import NamedTuple

from shardline_proto import shard_pb2 as pb


class Chunk(NamedTuple):
    slot: int
    start: int
    length: int
    outputs: int  # how many of its last tokens need one


class Rows:
    """A step's tokens, one a row."""

    def __init__(self, chunks: list[Chunk]) -> None:
        self.chunks = chunks
        self.slots: list[int] = []
        self.positions: list[int] = []
        self.wanted: list[int] = []  # the rows that need an output
        for slot, start, length, outputs in chunks:
            self.slots += [slot] * length
            self.positions += range(start, start + length)
            self.wanted += range(len(self.slots) - outputs, len(self.slots))

    @classmethod
    def of(cls, step: pb.Step) -> "Rows":
        return cls(list(map(Chunk, *[iter(step.chunks)] * 4)))

    def placed(self) -> Iterator[tuple[int, Chunk]]:
        """Each chunk, after its first row."""
        row = 0
        for chunk in self.chunks:
            yield row, chunk
            row += chunk.length
