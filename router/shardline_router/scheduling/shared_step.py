"""Divides the rows of one step among tenants.

A step's time grows with its rows. Every sequence in it waits for all of them, and so does a
request that arrives while it runs. So where there are several tenants, steps are kept short.
"""

from operator import attrgetter

from shardline_router.scheduling.lanes import PROMOTED, Lane
from shardline_router.scheduling.prefill_budget import MIN_TOKENS
from shardline_router.scheduling.sequence import Sequence

# A lane's replies keep this part of its share of a step, even while it is other lanes' turn.
_RESERVED_PART = 1 / 4
# After a lane that had rows to spare, the others may add only this part of a step. It is smaller
# if that lane waits for a reply's first token.
_ADDED_PART, _ADDED_TO_FIRST_TOKEN = 1 / 4, 1 / 16
_STEPS_UNTIL_ALONE = 256  # Another tenant is expected back for this long after it has left.


class StepSizer:
    """Halves the steps of a tenant with a backlog, between the requests of another. The next of
    those will have to wait for the rest of such a step."""

    def __init__(self) -> None:
        self._num_steps_alone = _STEPS_UNTIL_ALONE

    def size(self, lanes: list[Lane], usual_size: float) -> float:
        """Call it once for each step."""
        is_alone = len({lane.tenant.name for lane in lanes}) == 1
        self._num_steps_alone = self._num_steps_alone + 1 if is_alone else 0
        if not 0 < self._num_steps_alone <= _STEPS_UNTIL_ALONE:
            return usual_size
        sequences = (s for lane in lanes for s in (*lane.running, *lane.waiting))
        backlog = sum(s.num_tokens - s.num_computed_tokens for s in sequences)
        return max(usual_size / 2, MIN_TOKENS) if backlog > 2 * usual_size else usual_size


class SharedStep:
    """Call `begin_turn` and `end_turn` for each of the lanes, in order."""

    def __init__(self, lanes: list[Lane], size: int) -> None:
        self.max_tokens = self._size = size
        self._later_weight = sum([lane.tenant.weight for lane in lanes])
        top = next((lane.priority for lane in lanes if lane.priority != PROMOTED), PROMOTED)
        peers = [lane for lane in lanes if lane.priority <= top]
        rows_per_weight = _RESERVED_PART * size / sum([lane.tenant.weight for lane in peers])
        self._reserved = {
            lane: min(
                int(rows_per_weight * lane.tenant.weight),
                sum([sequence.is_decoding for sequence in lane.running]),
            )
            for lane in peers[1:]
        }
        self._num_reserved = sum(self._reserved.values())  # for the lanes still to come

    def begin_turn(self, lane: Lane) -> int:
        """The size that the step may have after this lane's turn."""
        self._num_reserved -= self._reserved.get(lane, 0)
        self._later_weight -= lane.tenant.weight
        return self.max_tokens - self._num_reserved

    def end_turn(self, lane: Lane, num_step_tokens: int) -> None:
        """A lane that cannot use more rows gets its share as more and shorter steps. The more the
        later lanes outweigh it, the more they may add."""
        if not lane.num_tokens or lane.priority == PROMOTED:
            return
        size = self._size * max(1, self._later_weight / lane.tenant.weight)
        if lane.has_first_token and not lane.wants_more:
            rows = size * _ADDED_TO_FIRST_TOKEN
        else:
            rows = max(size * _ADDED_PART, MIN_TOKENS)
        self.max_tokens = min(self.max_tokens, num_step_tokens + max(int(rows), self._num_reserved))


def running_order(lane: Lane, num_rows: int) -> tuple[list[Sequence], list[Sequence]]:
    """The running sequences that go before the lane's waiting ones, and those that go after.

    There may be fewer rows than replies to decode. Those then take turns, and leave up to half of
    the rows to prompts.
    """
    decoding = [sequence for sequence in lane.running if sequence.is_decoding and sequence.has_work]
    decoding.sort(key=attrgetter("last_step"))
    prefilling = [sequence for sequence in lane.running if not sequence.is_decoding]
    half = max(0, num_rows + 1) // 2
    return decoding[:half] + prefilling, decoding[half:]
