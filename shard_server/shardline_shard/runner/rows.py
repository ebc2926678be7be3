"""A step's tokens, laid out as the rows of one batch."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from shardline_proto import shard_pb2 as pb
from shardline_shard.ops.interface import CONTINUE_STATE, NO_BLOCK, ZERO_STATE


def tuples(numbers: Sequence[int], size: int) -> Iterator[tuple[int, ...]]:
    """The entries of one of a Step's flat lists."""
    return zip(*[iter(numbers)] * size, strict=True)


class Chunk(NamedTuple):
    """The consecutive tokens that a step computes for one sequence."""

    slot: int
    start: int
    length: int
    num_outputs: int  # how many of its last tokens need logits


class StateBlocks(NamedTuple):
    """Where the rows' recurrent states are read and written; see Batch."""

    state_in: list[int]
    state_out: list[int]
    # A row writes only one block, so any more are (source, destination) copies after the pass.
    copies: list[tuple[int, int]]


class Rows:
    def __init__(self, chunks: list[int], has_drafts: bool = False) -> None:
        """`chunks` has the fields of each Chunk in turn, as a Step does."""
        self._flat_chunks, self.has_drafts = chunks, has_drafts
        self.lengths = chunks[2::4]  # of the chunks
        self.slots: list[int] = []
        self.positions: list[int] = []
        self.output_rows: list[int] = []  # the rows that need logits
        if self.lengths == chunks[3::4] == [1] * len(self.lengths):  # decoding needs no loop
            self.slots, self.positions = chunks[::4], chunks[1::4]
            self.output_rows += range(len(self.slots))
            return
        for slot, start, length, num_outputs in tuples(chunks, 4):
            self.slots += [slot] * length
            self.positions += range(start, start + length)
            self.output_rows += range(len(self.slots) - num_outputs, len(self.slots))

    @classmethod
    def of(cls, step: pb.Step) -> "Rows":
        return cls(step.chunks[:], bool(step.drafts))

    @cached_property
    def chunks(self) -> list[Chunk]:
        return list(map(Chunk._make, tuples(self._flat_chunks, 4)))

    def with_first_rows(self) -> Iterator[tuple[int, Chunk]]:
        """(its first row, the chunk) for each chunk."""
        row = 0
        for chunk in self.chunks:
            yield row, chunk
            row += chunk.length

    def state_blocks(self, step: pb.Step, group: int) -> StateBlocks:
        """For one recurrent group. X-LoRA's scaling pass may have only the start of a step's chunk,
        or none of it; the step's reads and writes for the missing rows are skipped."""
        blocks = StateBlocks([CONTINUE_STATE] * len(self.slots), [NO_BLOCK] * len(self.slots), [])
        by_slot = {chunk.slot: (row, chunk) for row, chunk in self.with_first_rows()}
        for row, _ in by_slot.values():
            blocks.state_in[row] = ZERO_STATE
        for slot, in_group, block in tuples(step.state_reads, 3):
            if in_group == group and slot in by_slot:
                blocks.state_in[by_slot[slot][0]] = block
        for slot, in_group, num_tokens, block in tuples(step.state_writes, 4):
            if in_group != group or slot not in by_slot:
                continue
            first_row, chunk = by_slot[slot]
            if num_tokens <= chunk.start + chunk.length:
                row = first_row + num_tokens - 1 - chunk.start
                if blocks.state_out[row] == NO_BLOCK:
                    blocks.state_out[row] = block
                else:
                    blocks.copies.append((blocks.state_out[row], block))
        return blocks
