"""One set of shards that serves, from their handshake until one of them is lost."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from shardline_proto import shard_pb2 as pb
from shardline_router.adapters.registry import AdapterRegistry
from shardline_router.core.limits import MAX_DEVICE_ADAPTERS
from shardline_router.generation.generation import Generation
from shardline_router.replicas import speculation
from shardline_router.replicas.adapter_sync import AdapterSync
from shardline_router.replicas.handshake import ModelInfo
from shardline_router.replicas.masks import Masker
from shardline_router.replicas.pipeline import StepPipeline
from shardline_router.replicas.session import ReplicaLost, ReplicaSession
from shardline_router.replicas.shard import Shard
from shardline_router.replicas.step_loop import StepLoop
from shardline_router.replicas.step_metrics import StepMetrics
from shardline_router.runtime import awake
from shardline_router.scheduling.bursts import Bursts
from shardline_router.scheduling.prefill_budget import PrefillBudget
from shardline_router.scheduling.residency import AdapterResidency
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.telemetry.metrics import Metrics


class ReplicaGrows(ReplicaLost):
    """Not a fault: the replica ends so that it can form again with a larger cache."""


class Replica:
    """Puts a session, a scheduler and a step loop together, and watches the shards.

    A replica runs once. When `run` returns, its unfinished generations are still in its scheduler,
    for the pool to move elsewhere.
    """

    def __init__(
        self,
        shards: list[Shard],
        model_info: ModelInfo,
        adapters: AdapterRegistry,
        heartbeat_timeout: float,
        metrics: Metrics,
    ) -> None:
        self.shards, self._model_info, self._timeout = shards, model_info, heartbeat_timeout
        self.limits = limits = model_info.limits_on(shards)
        self.is_reduced = limits != model_info.limits  # it has less memory than the first replica
        self._adapter_capacity = adapters.capacity
        residency = AdapterResidency(adapters.capacity, MAX_DEVICE_ADAPTERS)
        self.scheduler = Scheduler(
            limits.new_cache_manager(), limits.slots, residency, PrefillBudget(limits.step_seconds)
        )
        speculator = speculation.speculator(self.scheduler, model_info.limits, shards[0].info)
        bursts = Bursts(self.scheduler) if shards[0].info.kernels.startswith("cpu") else None
        self.pipeline = StepPipeline(self.scheduler, model_info.vocab_size, speculator, bursts)

        self._session = session = ReplicaSession(shards)
        self.collective, self.fallbacks = session.collective, session.fallbacks
        self.shares_a_gpu = session.shares_a_gpu
        self._wake = wake = asyncio.Event()
        self.adapter_sync = AdapterSync(shards, adapters, residency, wake.set)
        self._masker = Masker(self.scheduler, model_info.vocab_size, wake.set)
        self._metrics = StepMetrics(metrics)
        self._step_loop = StepLoop(
            session, self.pipeline, self._masker, self.adapter_sync, self._metrics, wake
        )

    @property
    def totals(self) -> dict[str, int]:
        return {
            "steps": self.pipeline.num_steps,
            "preemptions": self.scheduler.num_preemptions,
            "adapter_swaps": self.scheduler.residency.num_swaps,
        }

    def can_extend(self, generation: Generation) -> bool:
        """Whether the KV cache could hold the sequence with one more token."""
        sequence = generation.sequence
        return len(sequence.tokens) < self.limits.longest_sequence(sequence.cache.scaling_pass)

    def add(self, generation: Generation) -> None:
        generation.sequence.may_draft = speculation.may_draft(generation, self.shards[0].info)
        self.pipeline.add(generation)
        self._masker.queue_if_waiting(generation)
        self._wake.set()  # StepLoop._send_steps then schedules it

    def remove(self, generation: Generation) -> None:
        self.scheduler.remove(generation.sequence)
        self._wake.set()

    async def run(
        self, settings: pb.Allocate, on_ready: Callable[[], None], on_step: Callable[[], None]
    ) -> ReplicaLost:
        """Serves until the replica is lost, and returns why. `settings` has the fields that are
        the same for every replica."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._watch_progress())
                await self._session.open(self._with_sizes(settings))
                await self.adapter_sync.catch_up()
                on_ready()
                if self.is_reduced:
                    tasks.create_task(self._watch_memory())
                await self._step_loop.run(tasks, on_step)
        except* ReplicaLost as losses:
            lost = losses.exceptions[0]
        finally:
            self._session.close()
        assert isinstance(lost, ReplicaLost)
        self._metrics.replica_lost()
        return lost

    def _with_sizes(self, settings: pb.Allocate) -> pb.Allocate:
        full = self._model_info.limits
        allocate = pb.Allocate(
            blocks=self.limits.blocks,
            state_blocks=self.limits.state_blocks,
            slots=full.slots,
            max_sequence_tokens=full.max_total_tokens,
            max_step_tokens=full.max_step_tokens,
            vocab_size=self._model_info.vocab_size,
            adapter_values=self._adapter_capacity,
            max_adapters=MAX_DEVICE_ADAPTERS,
        )
        if (speculator := self.pipeline.speculator) and (draft_slots := speculator.draft_slots):
            allocate.draft_slots, allocate.draft_slot_tokens = draft_slots.count, draft_slots.length
        allocate.MergeFrom(settings)
        return allocate

    async def _watch_progress(self) -> NoReturn:
        """A step may take any time, as long as every shard answers and kernels keep finishing."""
        in_flight, last_seen, num_stalls = self.pipeline.in_flight, None, 0
        while True:
            await asyncio.sleep(self._timeout / (awake.CHECKS if in_flight else 1))
            infos = await self._session.refresh(self._timeout)
            is_masking = self._step_loop.is_masking
            seen = (self.pipeline.num_steps, is_masking, [info.progress for info in infos])
            if seen != last_seen or is_masking or not in_flight:
                last_seen, num_stalls = (seen if in_flight else None), 0
            elif (num_stalls := num_stalls + 1) >= awake.CHECKS:
                raise ReplicaLost(f"a step made no progress for {self._timeout:g} s", self.shards)

    async def _watch_memory(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._timeout)
            await self._session.refresh(self._timeout, measure_memory=True)
            possible = self._model_info.limits_on(self.shards)
            if self.limits.is_worth_growing(possible, self._model_info.limits):
                raise ReplicaGrows(f"its memory now holds {possible.kv_cache_tokens} tokens")
