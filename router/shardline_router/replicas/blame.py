"""Tells a request that crashes the shards from those that only shared its steps."""

from collections.abc import Iterable

from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.step import ScheduledStep

# After two crashes a sequence is a suspect, and runs alone. Two more prove that it is the cause.
_MAX_CRASHES = 4


def blame(in_flight: Iterable[ScheduledStep]) -> Sequence | None:
    """Counts a crash against the sequences in these steps. Returns the cause, if it is certain."""
    chunks = [chunk for step in in_flight for chunk in step.chunks]
    ends = {chunk.sequence: chunk.end for chunk in chunks if chunk.is_valid}
    alone = len({chunk.sequence for chunk in chunks}) == 1
    for sequence, end in ends.items():
        sequence.crash_position = end
        if alone or not sequence.is_suspect:
            sequence.num_crashes += 1
    return next((sequence for sequence in ends if sequence.num_crashes >= _MAX_CRASHES), None)
