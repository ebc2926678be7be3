"""Sends one replica's steps and masks, and reads their results."""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn

from shardline_proto import shard_pb2 as pb
from shardline_router.replicas.adapter_sync import AdapterSync
from shardline_router.replicas.masks import Masker
from shardline_router.replicas.offload import Offloader
from shardline_router.replicas.pipeline import StepPipeline
from shardline_router.replicas.session import ReplicaSession
from shardline_router.replicas.step_metrics import StepMetrics
from shardline_router.scheduling.step import ScheduledStep


class StepLoop:
    """Joins a pipeline to an open session. Set `wake` whenever there may be something to send."""

    def __init__(
        self,
        session: ReplicaSession,
        pipeline: StepPipeline,
        masker: Masker,
        adapter_sync: AdapterSync,
        metrics: StepMetrics,
        wake: asyncio.Event,
        offloader: Offloader | None = None,
    ) -> None:
        self._session, self._pipeline, self._masker = session, pipeline, masker
        self._adapter_sync, self._metrics, self._wake = adapter_sync, metrics, wake
        self._offloader = offloader
        self._masks_due: asyncio.Queue[ScheduledStep] = asyncio.Queue()
        self.is_masking = False  # while it is set, the shards wait for the router

    async def run(self, tasks: asyncio.TaskGroup, on_step: Callable[[], None]) -> NoReturn:
        """Runs until it, or one of the tasks that it adds to `tasks`, raises ReplicaLost."""
        if self._offloader:
            self._offloader.tasks = tasks
        tasks.create_task(self._send_steps())
        tasks.create_task(self._send_masks())
        tasks.create_task(self._masker.run_background())
        while True:
            self._apply(await self._session.read(0))
            on_step()

    async def _send_steps(self) -> NoReturn:
        while True:
            self._wake.clear()
            for command in self._adapter_sync.take_commands():
                await self._session.write(command)
            while not self._pipeline.is_full and (commands := self._next_commands()):
                for command in commands:
                    await self._session.write(command)
            if self._offloader:
                for command in self._offloader.between_steps():
                    await self._session.write(command)
            await self._wake.wait()

    def _next_commands(self) -> list[pb.Command]:
        start = time.monotonic()
        if self._offloader:
            self._offloader.before_step()
        step = self._pipeline.schedule()
        commands = self._metrics.trace_reports()
        if step:
            commands.append(command := self._encode(step, start))
            if len(self._pipeline.in_flight) == 1:
                self._queue_masks(step)
            start = time.monotonic()
            while step := self._pipeline.extend_burst():
                command.following.append(self._encode(step, start).step)
                start = time.monotonic()
        return commands

    def _encode(self, step: ScheduledStep, scheduling_start: float) -> pb.Command:
        scheduled = time.monotonic()
        command = self._pipeline.encode(step)
        self._metrics.sending(step, scheduled - scheduling_start, time.monotonic() - scheduled)
        return command

    def _queue_masks(self, oldest: ScheduledStep) -> None:
        """A step's masks depend on all earlier tokens, so they wait until it is the oldest."""
        if oldest.masked_chunks:
            self._masks_due.put_nowait(oldest)

    async def _send_masks(self) -> NoReturn:
        while True:
            step = await self._masks_due.get()
            self.is_masking = True
            masks = await self._masker.for_step(step)
            self.is_masking = False
            await self._session.write(pb.Command(masks=masks), only_rank_0=True)

    def _apply(self, message: pb.StepResult) -> None:
        self._wake.set()
        # A result that was held back counts as if it had come when its step ended.
        results = [message, *message.following]
        ended = time.monotonic() - sum([result.seconds for result in results])
        for result in results:
            start, ended = time.monotonic(), ended + result.seconds
            applied = self._pipeline.apply(result, ended)
            self._masker.after_step(applied.step, result.seconds)
            if self._pipeline.in_flight:
                self._queue_masks(self._pipeline.in_flight[0])
            self._metrics.applied(applied, result.seconds, ended, time.monotonic() - start)
