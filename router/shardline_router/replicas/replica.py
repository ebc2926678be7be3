"""A replica of a model that generates."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from shardline_proto import shard_pb2 as pb
from shardline_router.adapters.registry import AdapterRegistry
from shardline_router.core.limits import MAX_DEVICE_ADAPTERS
from shardline_router.generation.generation import Generation
from shardline_router.replicas import speculation
from shardline_router.replicas.adapter_sync import AdapterSync
from shardline_router.replicas.base import Activity, BaseReplica
from shardline_router.replicas.handshake import ModelInfo
from shardline_router.replicas.masks import Masker
from shardline_router.replicas.offload import Offloader, has_tiers
from shardline_router.replicas.pipeline import StepPipeline
from shardline_router.replicas.session import ReplicaLost
from shardline_router.replicas.shard import Shard
from shardline_router.replicas.step_loop import StepLoop
from shardline_router.replicas.step_metrics import StepMetrics
from shardline_router.scheduling.bursts import Bursts
from shardline_router.scheduling.prefill_budget import PrefillBudget
from shardline_router.scheduling.residency import AdapterResidency
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.tile_cache import TileCache
from shardline_router.telemetry.metrics import Metrics


class ReplicaGrows(ReplicaLost):
    """Not a fault: the replica ends so that it can form again with a larger cache."""


class Replica(BaseReplica):
    """Puts a session, a scheduler and a step loop together.

    When `run` returns, its unfinished generations are still in its scheduler, for the pool to move
    elsewhere.
    """

    def __init__(
        self,
        shards: list[Shard],
        model_info: ModelInfo,
        adapters: AdapterRegistry,
        heartbeat_timeout: float,
        metrics: Metrics,
    ) -> None:
        super().__init__(shards, model_info, heartbeat_timeout)
        limits = self.limits
        self.is_reduced = limits != model_info.limits  # it has less memory than the first replica
        self._adapter_capacity = adapters.capacity
        residency = AdapterResidency(adapters.capacity, MAX_DEVICE_ADAPTERS)
        offloads = limits.prefix_caching and has_tiers(shards)
        self.scheduler = Scheduler(
            limits.new_cache_manager(offloads),
            limits.slots,
            residency,
            PrefillBudget(limits.step_seconds),
            tile_cache=TileCache(limits.image_cache_tokens),
        )
        speculator = speculation.speculator(self.scheduler, model_info.limits, shards[0].info)
        bursts = Bursts(self.scheduler) if shards[0].info.kernels.startswith("cpu") else None
        self._wake = wake = asyncio.Event()
        self._offloader = Offloader(shards, self.scheduler, wake.set) if offloads else None
        restorer = self._offloader.restorer if self._offloader else None
        self.pipeline = StepPipeline(
            self.scheduler, model_info.vocab_size, speculator, bursts, restorer
        )

        self.adapter_sync = AdapterSync(shards, adapters, residency, wake.set)
        self._masker = Masker(self.scheduler, model_info.vocab_size, wake.set)
        self._metrics = StepMetrics(metrics)
        self._step_loop = StepLoop(
            self._session,
            self.pipeline,
            self._masker,
            self.adapter_sync,
            self._metrics,
            wake,
            self._offloader,
        )

    @property
    def activity(self) -> Activity:
        is_waiting = bool(self.pipeline.in_flight) and not self._step_loop.is_masking
        return Activity(self.pipeline.num_steps, is_waiting)

    @property
    def totals(self) -> dict[str, int]:
        return super().totals | {
            "preemptions": self.scheduler.num_preemptions,
            "adapter_swaps": self.scheduler.residency.num_swaps,
            **(self._offloader.restorer.totals if self._offloader else {}),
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
        self.pipeline.remove(generation)
        self._wake.set()

    async def flush(self) -> None:
        if self._offloader:
            await self._offloader.flush()

    async def _serve(
        self, tasks: asyncio.TaskGroup, on_ready: Callable[[], None], on_step: Callable[[], None]
    ) -> NoReturn:
        await self.adapter_sync.catch_up()
        on_ready()
        if self.is_reduced:
            tasks.create_task(self._watch_memory())
        await self._step_loop.run(tasks, on_step)

    def _sizes(self) -> pb.Allocate:
        allocate = super()._sizes()
        allocate.adapter_values, allocate.max_adapters = self._adapter_capacity, MAX_DEVICE_ADAPTERS
        if (speculator := self.pipeline.speculator) and (draft_slots := speculator.draft_slots):
            allocate.draft_slots, allocate.draft_slot_tokens = draft_slots.count, draft_slots.length
        return allocate

    def _count_lost_steps(self) -> None:
        self._metrics.replica_lost()

    async def _watch_memory(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._timeout)
            await self._session.refresh(self._timeout, measure_memory=True)
            possible = self._model_info.limits_on(self.shards)
            if self.limits.is_worth_growing(possible, self._model_info.limits):
                raise ReplicaGrows(f"its memory now holds {possible.kv_cache_tokens} tokens")
