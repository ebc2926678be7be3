"""A replica of a model that pools. It has no cache, and takes its steps from the shared queue."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import NoReturn

from shardline_proto import shard_pb2 as pb
from shardline_router.replicas.base import Activity, BaseReplica
from shardline_router.replicas.handshake import ModelInfo
from shardline_router.replicas.pool_queue import PoolQueue, Step
from shardline_router.replicas.session import ReplicaLost
from shardline_router.replicas.shard import Shard
from shardline_router.telemetry.metrics import Metrics

# With a second step queued, the shards do not idle while the router handles a result.
_MAX_STEPS_IN_FLIGHT = 2
_METHOD = "prefill"  # the label of these steps in the metrics


class PoolingReplica(BaseReplica):
    """When `run` returns, `in_flight` has the steps that must be queued again."""

    def __init__(
        self,
        shards: list[Shard],
        model_info: ModelInfo,
        queue: PoolQueue,
        heartbeat_timeout: float,
        metrics: Metrics,
    ) -> None:
        super().__init__(shards, model_info, heartbeat_timeout)
        self._queue, self._metrics = queue, metrics
        self.in_flight: deque[Step] = deque()  # oldest first
        self._capacity = asyncio.Semaphore(_MAX_STEPS_IN_FLIGHT)
        self._num_steps = 0
        self._step_start = 0.0  # when the oldest step in flight became the oldest

    @property
    def activity(self) -> Activity:
        return Activity(self._num_steps, bool(self.in_flight))

    async def flush(self) -> None:
        """Before a handover it takes no more steps, and so it can finish those that it has."""
        while self.leaving.is_set() and self.in_flight:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    async def _serve(
        self, tasks: asyncio.TaskGroup, on_ready: Callable[[], None], on_step: Callable[[], None]
    ) -> NoReturn:
        on_ready()
        tasks.create_task(self._send_steps())
        while True:
            self._apply(await self._session.read(0))
            on_step()

    async def _send_steps(self) -> None:
        max_tokens = self.limits.max_step_tokens
        max_inputs = self.limits.max_batch_size or max_tokens
        while True:
            await self._capacity.acquire()
            while not self.leaving.is_set():
                if step := self._queue.take_step(max_tokens, max_inputs):
                    break
                await self._queue.has_work.wait()
            else:
                return
            if not self.in_flight:
                self._step_start = time.monotonic()
            self.in_flight.append(step)
            self._metrics.steps.labels(_METHOD).inc()
            self._metrics.admitted.observe(len(step))
            await self._session.write(pb.Command(pool=_encode(step)))

    def _apply(self, result: pb.StepResult) -> None:
        rows = result.pooled
        if len(rows) != 4 * len(self.in_flight[0]) * self._model_info.info.pooled_size:
            raise ReplicaLost(f"shard {self.shards[0].address} sent a result of the wrong size")
        self._queue.deliver(self.in_flight.popleft(), rows)
        self._capacity.release()
        self._num_steps += 1
        start, self._step_start = self._step_start, time.monotonic()
        self._metrics.finished_steps.labels(_METHOD).inc()
        durations = self._metrics.step_durations
        durations["inference"].labels(_METHOD).observe(self._step_start - start)
        durations["forward"].labels(_METHOD).observe(result.seconds)

    def _count_lost_steps(self) -> None:
        self._metrics.lost_steps.labels(_METHOD).inc(len(self.in_flight))


def _encode(step: Step) -> pb.PoolStep:
    inputs = [call.inputs[index] for call, index in step]
    message = pb.PoolStep(
        tokens=b"".join([input.ids for input in inputs]),
        lengths=[len(input.ids) for input in inputs],
    )
    if any(input.second_segment < len(input.ids) for input in inputs):
        message.second_segments.extend([input.second_segment for input in inputs])
    if any(input.skipped for input in inputs):
        message.skipped.extend([input.skipped for input in inputs])
    return message
