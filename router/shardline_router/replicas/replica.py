"""Drives one set of shards, from their handshake until one of them is lost."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NoReturn, TypeVar

import grpc

from shardline_proto import shard_pb2 as pb
from shardline_router.adapters.adapter import Adapter
from shardline_router.adapters.registry import AdapterRegistry
from shardline_router.core.errors import ErrorKind, RequestError, StartupError
from shardline_router.core.limits import MAX_DEVICE_ADAPTERS
from shardline_router.generation.generation import Generation
from shardline_router.replicas import masks, speculation, wire
from shardline_router.replicas.handshake import ModelInfo
from shardline_router.replicas.shard import Shard
from shardline_router.replicas.step_metrics import StepMetrics
from shardline_router.runtime import awake
from shardline_router.scheduling.prefill_budget import PrefillBudget
from shardline_router.scheduling.residency import Residency
from shardline_router.scheduling.scheduler import ScheduledStep, Scheduler
from shardline_router.telemetry.metrics import Metrics

T = TypeVar("T")

_STEPS_IN_FLIGHT = 2
_JOIN_SECONDS = 90
_ADAPTER_SECONDS = 600
_REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.UNKNOWN)


class ReplicaLost(Exception):
    def __init__(self, reason: str, hung: list[Shard] | None = None) -> None:
        super().__init__(reason)
        self.hung = hung or []


class ReplicaGrows(ReplicaLost):
    """No fault: the replica ends so that it can form again with a larger KV cache."""


class Replica:
    def __init__(
        self,
        shards: list[Shard],
        served: ModelInfo,
        adapters: AdapterRegistry,
        heartbeat_timeout: float,
        metrics: Metrics,
    ) -> None:
        self.shards = shards
        self.limits = limits = served.limits_on(shards)
        self.is_reduced = limits.blocks < served.limits.blocks
        self.scheduler: Scheduler[Generation] = Scheduler(
            limits.blocks,
            limits.slots,
            limits.tables,
            Residency(adapters.values, MAX_DEVICE_ADAPTERS),
            PrefillBudget(limits.step_seconds),
        )
        self._speculator = speculation.speculator(self.scheduler, served.limits, shards[0].info)
        self._last_result = 0.0
        self.in_flight: deque[ScheduledStep[Generation]] = deque()
        self.steps = 0
        hosts = {shard.info.shared_memory for shard in shards}
        together = len(hosts) == 1 and hosts != {""}
        self.collective = "nccl" if shards[0].info.gpu else "shared memory" if together else "gloo"
        self.fallbacks = {name for shard in shards for name in shard.info.fallbacks}
        self._served, self._timeout = served, heartbeat_timeout
        self._calls = [shard.run() for shard in shards]
        self._wake = asyncio.Event()
        self._writing = asyncio.Lock()
        self._masks_due: asyncio.Queue[ScheduledStep[Generation]] = asyncio.Queue()
        self._masker = masks.Masker(self.scheduler, served.vocab_size, self._wake.set)
        self._masking = False  # so it is the router that a step waits for
        self._watcher = StepMetrics(metrics)
        self._adapters = adapters
        self._held: set[Adapter] = set()
        self._dropped: list[str] = []
        self._adapter_failure: str | None = None  # a shard neither took one nor refused it

    @property
    def totals(self) -> dict[str, int]:
        own = self.scheduler
        return {
            "steps": self.steps,
            "preemptions": own.preemptions,
            "adapter_swaps": own.residency.swaps,
        }

    def can_extend(self, generation: Generation) -> bool:
        """Whether the KV cache could hold the sequence with one more token."""
        return len(generation.tokens) < self.limits.longest_sequence(generation.passes)

    def add(self, generation: Generation) -> None:
        generation.may_draft = speculation.may_draft(generation, self.shards[0].info)
        self.scheduler.add(generation)
        self._masker.follow(generation)
        self._wake.set()

    def remove(self, generation: Generation) -> None:
        self.scheduler.remove(generation)
        self._wake.set()

    async def load(self, adapter: Adapter) -> None:
        self._held.add(adapter)
        calls = (shard.load_adapter(adapter.chunks(), _ADAPTER_SECONDS) for shard in self.shards)
        answers = await asyncio.gather(*calls, return_exceptions=True)
        for shard, answer in zip(self.shards, answers, strict=True):
            if isinstance(answer, pb.AdapterInfo):
                adapter.info = answer
            elif isinstance(answer, grpc.aio.AioRpcError) and answer.code() in _REFUSALS:
                adapter.refusal = answer.details()
            else:
                self._held.discard(adapter)
                why = answer.details() if isinstance(answer, grpc.aio.AioRpcError) else repr(answer)
                self._adapter_failure = (
                    f"sending the adapter {adapter.name!r} to shard {shard.address} failed: {why}"
                )
                self._wake.set()

    def drop(self, adapter: Adapter) -> None:
        self._held.discard(adapter)
        self._dropped.append(adapter.id)
        self.scheduler.residency.forget(adapter.id)
        self._wake.set()

    async def run(
        self, settings: pb.Allocate, on_ready: Callable[[], None], on_step: Callable[[], None]
    ) -> ReplicaLost:
        """`settings` has the fields that are the same for every replica."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._watch())
                await self._allocate(settings)
                await self._catch_up()
                on_ready()
                tasks.create_task(self._send())
                tasks.create_task(self._send_masks())
                tasks.create_task(self._masker.run_background())
                if self.is_reduced:
                    tasks.create_task(self._watch_memory())
                for rank in range(1, len(self.shards)):
                    tasks.create_task(self._read(rank))  # they say nothing more, unless they fail
                while True:
                    self._apply(await self._read(0))
                    on_step()
        except* ReplicaLost as losses:
            lost = losses.exceptions[0]
        finally:
            for call in self._calls:
                call.cancel()
        assert isinstance(lost, ReplicaLost)
        self._watcher.lost()
        return lost

    async def _allocate(self, settings: pb.Allocate) -> None:
        limits = self._served.limits
        plan = pb.Allocate(
            blocks=self.limits.blocks,
            slots=limits.slots,
            max_sequence_tokens=limits.max_total_tokens,
            max_step_tokens=limits.max_batch_prefill_tokens,
            vocab_size=self._served.vocab_size,
            session=secrets.token_hex(16),
            fallbacks=self.fallbacks,
            adapter_values=self._adapters.values,
            max_adapters=MAX_DEVICE_ADAPTERS,
            shared_memory=self.collective == "shared memory",
            hosts=[shard.info.collective_host or shard.address.host for shard in self.shards],
            port=self.shards[0].info.collective_port,
        )
        plan.MergeFrom(settings)
        if self._speculator and (draft_slots := self._speculator.draft_slots):
            plan.draft_slots, plan.draft_slot_tokens = draft_slots.count, draft_slots.length
        try:
            async with asyncio.timeout(_JOIN_SECONDS), asyncio.TaskGroup() as tasks:
                await self._write(pb.Command(allocate=plan))
                for rank in range(len(self.shards)):
                    tasks.create_task(self._read(rank))
        except* TimeoutError:
            raise ReplicaLost(
                f"its shards did not find each other at {', '.join(plan.hosts)}; check "
                "--collective-host"
            ) from None
        except* ReplicaLost as losses:
            raise losses.exceptions[0] from None

    async def _catch_up(self) -> None:
        """Until the shards hold every adapter, as more may come and go meanwhile."""
        adapters = self._adapters
        while adapter := next((own for own in adapters.live if own not in self._held), None):
            known = bool(adapter.info.kind)
            with adapters.holding({adapter}):
                await self.load(adapter)
            self._check_adapters()
            reason = adapter.refusal or adapters.misfit([adapter])
            if reason and known:
                adapter.refusal = None
                raise ReplicaLost(f"it refuses the adapter {adapter.name!r}: {reason}")
            if reason and adapters.named.get(adapter.name) is adapter:
                raise StartupError(f"the adapter {adapter.name!r} is refused: {reason}")
        for adapter in self._held.difference(adapters.live):
            self.drop(adapter)

    def _check_adapters(self) -> None:
        if self._adapter_failure:
            raise ReplicaLost(self._adapter_failure)

    async def _send(self) -> NoReturn:
        while True:
            self._wake.clear()
            self._check_adapters()
            while self._dropped:
                await self._write(pb.Command(drop_adapter=self._dropped.pop()))
            while len(self.in_flight) < _STEPS_IN_FLIGHT and (commands := self._plan()):
                for command in commands:
                    await self._write(command)
            await self._wake.wait()

    def _plan(self) -> list[pb.Command]:
        start, speculator = time.monotonic(), self._speculator
        plan = speculator.schedule(self.in_flight) if speculator else self.scheduler.schedule()
        commands, planned = self._watcher.departures(), time.monotonic()
        if plan:
            places = self.scheduler.residency.places
            commands.append(wire.encode(plan, self._served.vocab_size, places))
            self._watcher.sending(plan, planned - start, time.monotonic() - planned)
            self.in_flight.append(plan)
            if len(self.in_flight) == 1:
                self._now_first(plan)
        return commands

    def _now_first(self, plan: ScheduledStep[Generation]) -> None:
        """Every token before this step's is known, so its masks can be."""
        if masks.guided(plan):
            self._masks_due.put_nowait(plan)

    async def _send_masks(self) -> NoReturn:
        while True:
            plan = await self._masks_due.get()
            self._masking = True
            computed = await self._masker.for_step(plan)
            self._masking = False
            await self._write(pb.Command(masks=computed), shards=1)

    def _apply(self, result: pb.StepResult) -> None:
        arrived, generated, accepted = time.monotonic(), 0, 0
        plan, speculator = self.in_flight.popleft(), self._speculator
        self.steps += 1
        self._wake.set()
        for chunk, tokens in wire.decode(plan, result, self._served.vocab_size):
            generation = chunk.sequence
            if chunk.epoch != generation.epoch:
                continue
            ids = [token.id for token in tokens]
            if chunk.draft and speculator:
                if not (held := speculator.verify(plan, chunk, ids)):
                    continue
                del ids[held:], tokens[held:]
            if -1 in ids:
                generation.job.fail(
                    RequestError(
                        ErrorKind.FAILED,
                        "the model's logits are not finite, or every token is banned",
                    )
                )
                continue
            self.scheduler.confirm(chunk, ids)
            for position, token in enumerate(tokens, chunk.end + 1 - len(tokens)):
                generation.receive(position, token)
                if generation.ended:
                    if chunk.current:  # one that failed has been removed already
                        self.scheduler.remove(generation)
                    break
            if generation.matcher:
                self._masker.follow(generation)
            generated += bool(tokens) and chunk.end >= generation.prompt_length
            if chunk.draft:
                own = position - (chunk.end + 1 - len(tokens))  # fewer if the reply ended
                generation.accepted += own
                accepted += own
        self._masker.last_step_seconds = result.seconds
        if self.in_flight:
            self._now_first(self.in_flight[0])
        if plan.prompt_room is not None:
            self.scheduler.pace.learn(plan.tokens, result.seconds - result.draft_seconds)
        if speculator:
            interval, self._last_result = arrived - self._last_result, arrived
            speculator.learn(plan, result.seconds, result.draft_seconds, interval)
            self._watcher.verified(plan.drafted, accepted)
        self._watcher.applied(result, arrived, generated + accepted)

    async def _watch(self) -> NoReturn:
        """A step may take any time, as long as every shard answers and some kernel finishes."""
        last_seen, stalls = None, 0
        while True:
            await asyncio.sleep(self._timeout / (awake.CHECKS if self.in_flight else 1))
            infos = await asyncio.gather(*map(self._ask, self.shards))
            seen = (self.steps, self._masking, [info.progress for info in infos])
            if seen != last_seen or self._masking or not self.in_flight:
                last_seen, stalls = (seen if self.in_flight else None), 0
            elif (stalls := stalls + 1) >= awake.CHECKS:
                raise ReplicaLost(f"a step made no progress for {self._timeout:g} s", self.shards)

    async def _watch_memory(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._timeout)
            await asyncio.gather(*(self._ask(shard, measure_memory=True) for shard in self.shards))
            possible = self._served.limits_on(self.shards)
            if self.limits.is_worth_growing(possible, self._served.limits):
                raise ReplicaGrows(f"its memory now holds {possible.kv_cache_tokens} tokens")

    async def _ask(self, shard: Shard, measure_memory: bool = False) -> pb.ShardInfo:
        answer = self._call(shard, shard.refresh(None, measure_memory))
        try:
            return await awake.wait_for(answer, self._timeout)
        except TimeoutError:
            reason = f"shard {shard.address} did not answer for {self._timeout:g} s"
            raise ReplicaLost(reason, [shard]) from None

    async def _write(self, command: pb.Command, shards: int | None = None) -> None:
        async with self._writing:  # gRPC takes one at a time
            for shard, call in zip(self.shards[:shards], self._calls, strict=False):
                try:
                    await self._call(shard, call.write(command))
                except asyncio.InvalidStateError:
                    raise ReplicaLost(f"shard {shard.address}: {await call.details()}") from None

    async def _read(self, rank: int) -> pb.StepResult:
        result = await self._call(self.shards[rank], self._calls[rank].read())
        if not isinstance(result, pb.StepResult):
            raise ReplicaLost(f"shard {self.shards[rank].address} ended its call")
        return result

    async def _call(self, shard: Shard, call: Awaitable[T]) -> T:
        try:
            return await call
        except grpc.aio.AioRpcError as error:
            raise ReplicaLost(f"shard {shard.address}: {error.details()}") from None
