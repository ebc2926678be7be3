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
    """Shortens the steps of a tenant with a backlog, between the requests of another. The next of
    those will have to wait for the rest of such a step, which should take no longer than its own
    prefill does."""

    def __init__(self) -> None:
        self._num_steps_alone = _STEPS_UNTIL_ALONE
        self._prefill_tokens: dict[str, int] = {}  # by tenant, when several were last busy

    def size(self, lanes: list[Lane], usual_size: float) -> float:
        """Call it once for each step."""
        # A reply whose last token is in flight needs no more steps, but its tenant may come back.
        busy = {lane.tenant.name: lane for lane in lanes if _needs_steps(lane)}
        if len(busy) > 1:
            self._num_steps_alone = 0
            self._prefill_tokens = {
                name: _uncached_prompt_tokens(lane) for name, lane in busy.items()
            }
            return usual_size
        self._num_steps_alone += 1
        if self._num_steps_alone > _STEPS_UNTIL_ALONE:
            return usual_size
        sequences = (s for lane in lanes for s in (*lane.running, *lane.waiting))
        if sum(s.num_tokens - s.num_computed_tokens for s in sequences) <= 2 * usual_size:
            return usual_size
        shortest_prompt = min(
            tokens for name, tokens in self._prefill_tokens.items() if name not in busy
        )
        return max(min(usual_size / 2, shortest_prompt), usual_size / 4, MIN_TOKENS)


def _needs_steps(lane: Lane) -> bool:
    """Unlike `Sequence.has_work`, it counts a sequence that only waits for its mask."""
    return bool(lane.waiting) or any(s.num_tokens < s.max_length for s in lane.running)


def _uncached_prompt_tokens(lane: Lane) -> int:
    """Of its youngest sequence. Until that has been admitted, it is the whole prompt."""
    sequence = (lane.waiting or lane.running)[-1]
    return sequence.prompt_length - (sequence.initial_hit_tokens or 0)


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
