"""Multi-step scheduling: while nothing disturbs the running sequences, steps leave in bursts.

On a CPU with no spare core, each wake-up of the router or of a gRPC thread stalls a kernel. A burst
is several ordinary decode steps in one message, and the shard answers them in one message too.
"""

from collections import abc

from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.step import ScheduledStep

# A new request, a cancel or a stop waits for the steps in flight, so these may take only this long.
_SECONDS_IN_FLIGHT = 0.045
_MAX_STEPS_IN_FLIGHT = 16
_MAX_TOKENS_IN_FLIGHT = 256  # a burst's results are applied at once, which blocks the event loop


class Bursts:
    """Decides how many steps may be in flight. Call `observe` after every step.

    Bursts grow with the time since the last disturbance, as another one is likeliest soon after.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._num_calm_steps = 0
        self._step_seconds = 0.0

    def may_follow(self, in_flight: abc.Sequence[ScheduledStep]) -> bool:
        """Whether one more step may join the message of the last of these."""
        running, cache = self._scheduler.running, self._scheduler.kv_cache
        last, num_steps = in_flight[-1], len(in_flight) + 1
        return (
            num_steps <= min(self._num_calm_steps, _MAX_STEPS_IN_FLIGHT)
            and num_steps * self._step_seconds <= _SECONDS_IN_FLIGHT
            and num_steps * last.num_tokens <= _MAX_TOKENS_IN_FLIGHT
            and all(map(_only_decodes, in_flight))
            and len(last.chunks) == len(running)
            and not self._scheduler.waiting
            # A preemption would throw away all that its victim has in flight.
            and cache.pool.num_free >= len(running) * len(cache.config.kv_groups)
        )

    def observe(self, step: ScheduledStep, seconds: float, num_accepted_tokens: int) -> None:
        if _only_decodes(step):
            self._num_calm_steps += 1
            self._step_seconds += (seconds - self._step_seconds) / min(self._num_calm_steps, 4)
        # Drafts can start only between bursts, so these stay short while drafts are accepted.
        elif num_accepted_tokens or step.new_sequences or not step.num_draft_tokens:
            self._num_calm_steps = 0


def _only_decodes(step: ScheduledStep) -> bool:
    """Whether it is one token for each sequence, and the next step needs nothing of its result."""
    return step.num_tokens == len(step.chunks) and not (
        step.new_sequences or step.masked_chunks or step.draft_inputs
    )
