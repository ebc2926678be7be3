"""The open calls of a model that pools, and the results that they wait for."""

import asyncio
import time
from collections.abc import Sequence

from shardline_router.core.errors import ErrorKind, RequestError
from shardline_router.scheduling.pooling import Entry, PoolJob, PoolScheduler
from shardline_router.telemetry.timeline import Timeline
from shardline_router.text.pooling import TokenizedInput


class PoolCall(PoolJob):
    """`ended` is set once `rows` has every input's float32 numbers, or there is an `error`."""

    def __init__(
        self, operation: str, inputs: Sequence[TokenizedInput], priority: int, timeline: Timeline
    ) -> None:
        super().__init__([len(input.ids) for input in inputs], priority, timeline.tenant)
        self.operation, self.inputs, self.timeline = operation, inputs, timeline
        self.rows = [b""] * len(inputs)
        self.error: RequestError | None = None
        self.ended = asyncio.Event()


Step = Sequence[Entry[PoolCall]]


class PoolQueue:
    """Holds each call from `submit` until it ends or is withdrawn. Replicas take steps from it.

    A step leaves nothing in the shards, so the inputs of a lost one only have to be queued again.
    """

    def __init__(self) -> None:
        self._scheduler: PoolScheduler[PoolCall] = PoolScheduler()
        self.has_work = asyncio.Event()
        self.refusal: str | None = None  # why new calls fail, until a replica is ready again

    def __len__(self) -> int:
        return len(self._scheduler.jobs)

    @property
    def num_running(self) -> int:
        return sum(call.num_in_flight > 0 for call in self._scheduler.jobs)

    def submit(self, call: PoolCall) -> None:
        if self.refusal:
            raise RequestError(ErrorKind.UNAVAILABLE, self.refusal)
        self._scheduler.add(call)
        self.has_work.set()

    def withdraw(self, call: PoolCall) -> None:
        """Its steps in flight still run, and their results are dropped."""
        self._scheduler.remove(call)

    def refuse_all(self, reason: str) -> None:
        self.refusal = reason
        for call in list(self._scheduler.jobs):
            self._end(call, RequestError(ErrorKind.UNAVAILABLE, reason))

    def take_step(self, max_tokens: int, max_inputs: int) -> Step:
        """Clears `has_work` if there is none. Pass any other step to `deliver` or `requeue`."""
        if not (step := self._scheduler.schedule(max_tokens, max_inputs)):
            self.has_work.clear()
        for call, _ in step:
            if not call.timeline.started:
                call.timeline.scheduled(sum(call.lengths), cached_tokens=0)
        return step

    def deliver(self, step: Step, rows: bytes) -> None:
        self._scheduler.finish(step)
        size = len(rows) // len(step)
        for at, (call, input) in enumerate(step):
            call.rows[input] = rows[at * size : (at + 1) * size]
        for call in {call for call, _ in step} & self._scheduler.jobs:
            if not (call.pending or call.num_in_flight):
                call.timeline.last_token = time.monotonic()
                self._end(call, None)

    def requeue(self, steps: Sequence[Step], error: RequestError) -> bool:
        """Takes back a lost replica's steps. If it is certain that one call makes the shards crash,
        that call ends with the error, and the result is true."""
        if culprit := self._scheduler.requeue(steps):
            self._end(culprit, error)
        self.has_work.set()
        return culprit is not None

    def _end(self, call: PoolCall, error: RequestError | None) -> None:
        self._scheduler.remove(call)
        call.error = error
        call.ended.set()
