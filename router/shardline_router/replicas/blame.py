"""Tells a request that kills shards from those that were only nearby."""

from collections.abc import Iterable

from shardline_router.scheduling.scheduler import S, ScheduledStep

# Two crashes make a suspect, which runs alone; two more convict it.
_CONVICTION = 4


def blame(in_flight: Iterable[ScheduledStep[S]]) -> S | None:
    """Counts a crash against the sequences that were being computed; gives the culprit, if sure."""
    chunks = [chunk for plan in in_flight for chunk in plan.chunks]
    ends = {chunk.sequence: chunk.end for chunk in chunks if chunk.current}
    alone = len({chunk.sequence for chunk in chunks}) == 1
    for sequence, end in ends.items():
        sequence.struck_at = end
        if alone or not sequence.suspect:
            sequence.strikes += 1
    return next((sequence for sequence in ends if sequence.strikes >= _CONVICTION), None)
