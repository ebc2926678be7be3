"""Asks a replica's shards about their offloaded blocks, and waits for their transfers."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import TypeVar

import grpc

from shardline_proto import offload_pb2
from shardline_proto import shard_pb2 as pb
from shardline_router.replicas import wire
from shardline_router.replicas.shard import Shard
from shardline_router.runtime import awake
from shardline_router.scheduling.restores import DISK, HOST, Restore, Restorer, Tiers
from shardline_router.scheduling.scheduler import Scheduler

T = TypeVar("T")

_LOOKUP_SECONDS, _FLUSH_SECONDS, _SAVE_SECONDS = 2, 5, 30  # how long each may take
# Blocks that are still cached go to disk in batches of this size, each when the last is written.
_BATCH_BYTES = 32 << 20
# A batch wakes threads that compete with the kernels, so a busy replica lets small ones gather.
_BUSY_PAUSE_SECONDS = 1.0
_POLL_SECONDS = 0.25


def has_tiers(shards: list[Shard]) -> bool:
    return all(shard.info.host_tier_bytes or shard.info.disk_tier_bytes for shard in shards)


class Offloader:
    """Does a `Restorer`'s I/O. A call that fails counts as one that was too slow: it only costs
    time, and if the shard is lost, the session notices."""

    def __init__(self, shards: list[Shard], scheduler: Scheduler, wake: Callable[[], None]) -> None:
        self._shards, self._scheduler, self._wake = shards, scheduler, wake
        infos = [shard.info for shard in shards]
        groups = zip(*(info.cache_groups for info in infos), strict=True)
        tiers = Tiers(
            has_host=all(info.host_tier_bytes for info in infos),
            block_bytes=[max(group.block_bytes for group in alike) for alike in groups],
        )
        self.restorer = Restorer(scheduler, tiers, self._start)
        self._has_disk = any(info.disk_tier_bytes for info in infos)
        self._next_batch_time = 0.0
        self._is_saving = False
        self.tasks = asyncio.TaskGroup()  # the replica's, once it serves

    def before_step(self) -> None:
        """Saves cached blocks in the background, so that the disk has them after a crash too."""
        if not self._has_disk or self._is_saving:
            return
        if (now := time.monotonic()) < self._next_batch_time and len(self._scheduler):
            return
        if (size := self.restorer.save_cached(_BATCH_BYTES)) < _BATCH_BYTES:
            self._next_batch_time = now + _BUSY_PAUSE_SECONDS
        if size:
            self._is_saving = True
            self.tasks.create_task(self._await_batch(self.restorer.barrier()))

    def between_steps(self) -> list[pb.Command]:
        """Call it when no more steps can be sent. It gives the transfers that none took along."""
        self.restorer.look_ahead()
        transfers = self.restorer.take_transfers()
        return [pb.Command(transfers=wire.encode_transfers(transfers))] if transfers else []

    async def flush(self) -> None:
        """Saves all that is cached, or as much as it can in a few seconds."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                while True:
                    size = self.restorer.save_cached(_BATCH_BYTES, with_rolling=True)
                    if not await self._await_saves(self.restorer.barrier()) or size < _BATCH_BYTES:
                        return

    async def _await_batch(self, barrier: int) -> None:
        await self._await_saves(barrier)
        self._is_saving = False
        self._wake()

    async def _await_saves(self, barrier: int) -> bool:
        if await self._await_transfer(barrier, _SAVE_SECONDS) is None:
            self.restorer.cancel_transfer(barrier)
            return False
        return True

    def _start(self, restore: Restore) -> None:
        task = self.tasks.create_task(self._restore(restore))
        task.add_done_callback(lambda _: self._wake())
        restore.cancel = task.cancel

    async def _restore(self, restore: Restore) -> None:
        request = wire.block_list(restore.wanted)
        calls = (partial(shard.find_blocks, request) for shard in self._shards)
        nothing = offload_pb2.FoundBlocks(tiers=bytes(len(restore.wanted)))
        answers = await _answers(calls, _LOOKUP_SECONDS) or [nothing]
        # A block counts only if every rank has it, and takes as long as on the slowest.
        by_block = zip(*(answer.tiers for answer in answers), strict=True)
        found = bytes(min(tiers) and max(tiers) for tiers in by_block)
        rates = {
            HOST: min(answer.host_bytes_per_second or math.inf for answer in answers),
            DISK: min(answer.disk_bytes_per_second or math.inf for answer in answers),
        }
        if seconds := self.restorer.plan(restore, found, rates):
            self.restorer.finish(restore, await self._await_transfer(restore.id, seconds))

    async def _await_transfer(self, id: int, seconds: float) -> bytes | None:
        """Has the step loop send it. Returns which blocks every shard has restored."""
        self._wake()
        restorer, num_earlier_steps = self.restorer, self.restorer.num_scheduled
        calls = (partial(shard.await_restore, id) for shard in self._shards)
        # It starts only after the steps in flight, which on a CPU may take longer than it may.
        answers = await _answers(calls, seconds, lambda: restorer.num_applied >= num_earlier_steps)
        if not answers:
            return None
        return bytes(map(min, zip(*(answer.restored for answer in answers), strict=True)))


async def _answers(
    calls: Iterable[Callable[[], Awaitable[T]]],
    seconds: float,
    has_started: Callable[[], bool] = lambda: True,
) -> list[T]:
    """It is empty if any call fails, or takes longer than `seconds` from when it has started."""
    tasks = [asyncio.create_task(_unless_failed(call)) for call in calls]
    try:
        while not (has_started() or all(task.done() for task in tasks)):
            await asyncio.wait(tasks, timeout=_POLL_SECONDS)
        await awake.wait_for(asyncio.wait(tasks), seconds)
    except TimeoutError:
        return []
    finally:
        for task in tasks:
            task.cancel()
    outcomes = (task.result() for task in tasks if not task.cancelled())
    answers = [outcome for outcome in outcomes if outcome is not None]
    return answers if len(answers) == len(tasks) else []


async def _unless_failed(call: Callable[[], Awaitable[T]]) -> T | None:
    try:
        return await call()
    except (grpc.aio.AioRpcError, grpc.aio.UsageError):  # the latter once the channel is closed
        return None
