"""One replica's steps, from scheduling each to applying its result. No I/O and no clock.

It is a pipeline of steps in flight, and has nothing to do with pipeline parallelism.
"""

from collections import deque
from typing import NamedTuple

from shardline_proto import shard_pb2 as pb
from shardline_router.core.errors import ErrorKind, RequestError
from shardline_router.replicas import wire
from shardline_router.replicas.owner import SequenceOwner
from shardline_router.scheduling.bursts import Bursts
from shardline_router.scheduling.restores import Restorer
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.speculator import Speculator
from shardline_router.scheduling.step import ScheduledStep

# With a second step queued, the shards do not idle while the router handles a result. Only a
# burst adds more.
_MAX_STEPS_IN_FLIGHT = 2
_FAILED_TOKEN = -1
_FAILURE = "the model's logits are not finite, or every token is banned"


class AppliedStep(NamedTuple):
    step: ScheduledStep
    num_generated_tokens: int
    num_accepted_tokens: int  # those of them that were draft tokens


class StepPipeline:
    """The caller sends `encode` of each step that `schedule` or `extend_burst` returns, and passes
    each result to `apply`, in order. Outputs go to the sequences' owners, and a sequence that ends
    is removed."""

    def __init__(
        self,
        scheduler: Scheduler,
        vocab_size: int,
        speculator: Speculator | None = None,
        bursts: Bursts | None = None,
        restorer: Restorer | None = None,
    ) -> None:
        self.scheduler, self.speculator, self._bursts = scheduler, speculator, bursts
        self._restorer = restorer
        self.in_flight: deque[ScheduledStep] = deque()  # oldest first
        self.num_steps = 0  # whose results have been applied
        self._vocab_size = vocab_size
        self._last_result_time = 0.0

    @property
    def is_full(self) -> bool:
        if len(self.in_flight) == 1:
            return self.scheduler.goes_alone(self.in_flight[0])
        return len(self.in_flight) >= _MAX_STEPS_IN_FLIGHT

    def add(self, owner: SequenceOwner) -> None:
        self.scheduler.add(owner.sequence)
        if self._restorer:
            self._restorer.arrived(owner.sequence)

    def remove(self, owner: SequenceOwner) -> None:
        self.scheduler.remove(owner.sequence)
        if self._restorer:
            self._restorer.forget(owner.sequence)

    def schedule(self) -> ScheduledStep | None:
        """The next step, if there is work for one. Call it only while the pipeline is not full."""
        if self._restorer:
            self._restorer.begin_step()
        speculator = self.speculator
        step = speculator.schedule(self.in_flight) if speculator else self.scheduler.schedule()
        return step and self._start(step)

    def extend_burst(self) -> ScheduledStep | None:
        """Another step for the same message. Call it right after encoding the previous one."""
        if not (self._bursts and self._bursts.may_follow(self.in_flight)):
            return None
        step = self.scheduler.schedule()
        return step and self._start(step)

    def _start(self, step: ScheduledStep) -> ScheduledStep:
        self.in_flight.append(step)
        if self._restorer:
            self._restorer.scheduled(step)
        return step

    def encode(self, step: ScheduledStep) -> pb.Command:
        return wire.encode(step, self._vocab_size, self.scheduler.residency.placements)

    def apply(self, result: pb.StepResult, now: float) -> AppliedStep:
        """Applies the result of the oldest step in flight, which arrived at `now`, in seconds."""
        step, scheduler, speculator = self.in_flight.popleft(), self.scheduler, self.speculator
        self.num_steps += 1
        num_sampled = num_accepted = 0
        for chunk, tokens in wire.decode(step, result, self._vocab_size):
            sequence = chunk.sequence
            if chunk.epoch != sequence.epoch:  # `is_valid`, without the cost of a call
                continue
            owner: SequenceOwner = sequence.owner
            ids = [token.id for token in tokens]
            if chunk.draft and speculator:
                if not (num_kept := speculator.verify(step, chunk, ids)):
                    continue
                del ids[num_kept:], tokens[num_kept:]
            if _FAILED_TOKEN in ids:
                owner.fail(RequestError(ErrorKind.FAILED, _FAILURE))
                continue
            scheduler.confirm(chunk, ids)
            first_position = chunk.end + 1 - len(tokens)
            for position, token in enumerate(tokens, first_position):
                owner.receive(position, token)
                if owner.ended:
                    if chunk.is_valid:  # if it failed, it has been removed already
                        scheduler.remove(sequence)
                    break
            num_sampled += bool(tokens) and chunk.end >= sequence.prompt_length
            if chunk.draft:
                num_used = position - first_position  # the reply may end inside the draft
                sequence.num_accepted_tokens += num_used
                num_accepted += num_used
        self._observe_time(step, result, now)
        if self._restorer:
            self._restorer.applied(step, result.seconds - result.draft_seconds)
        if self._bursts:
            self._bursts.observe(step, result.seconds, num_accepted)
        return AppliedStep(step, num_sampled + num_accepted, num_accepted)

    def _observe_time(self, step: ScheduledStep, result: pb.StepResult, now: float) -> None:
        if step.prefill_tokens_left is not None:
            seconds = result.seconds - result.draft_seconds
            self.scheduler.prefill_budget.observe(
                step.num_tokens, seconds, step.num_new_tile_tokens
            )
        if self.speculator:
            interval, self._last_result_time = now - self._last_result_time, now
            self.speculator.observe(step, result.seconds, result.draft_seconds, interval)
