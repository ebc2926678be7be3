"""Routes each request to a replica, and to another when that one is lost."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from shardline_proto import shard_pb2 as pb
from shardline_proto.link import Address, Credentials
from shardline_router.adapters.registry import AdapterOptions, AdapterRegistry
from shardline_router.core.errors import ErrorKind, RequestError, StartupError
from shardline_router.generation.generation import Generation
from shardline_router.replicas.blame import blame
from shardline_router.replicas.discovery import Discovery
from shardline_router.replicas.handshake import ModelInfo, ProblemKind, objection
from shardline_router.replicas.replica import Replica, ReplicaGrows
from shardline_router.replicas.session import ReplicaLost
from shardline_router.replicas.shard import Shard
from shardline_router.scheduling.sizing import LimitFlags
from shardline_router.telemetry.calls import Telemetry
from shardline_router.text.tokenizer import Tokenizer

# A cached prefix draws a request to a busier replica if it saves this much per request there.
_TOKENS_PER_REQUEST = 64
# How long a blocked router fails liveness before it exits, so that a probe can read the cause.
_DYING_SECONDS = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PoolOptions:
    shards: Sequence[Address]
    credentials: Credentials
    limits: LimitFlags
    reduce_dtype: str
    heartbeat_timeout: float
    recovery_timeout: float
    adapters: AdapterOptions
    max_top_logprobs: int


class Notify(Protocol):
    """Tells whoever can restart shards which are `hung` or `unreachable`, or have `progressed`."""

    def __call__(self, event: str, **details: Any) -> None: ...


class ReplicaPool:
    def __init__(
        self,
        options: PoolOptions,
        model_id: str,
        tokenizer: Tokenizer,
        telemetry: Telemetry,
        notify: Notify,
    ) -> None:
        self.model_info: ModelInfo | None = None  # with the limits of the largest ready replica
        self._settled: ModelInfo | None = None  # with those of the first replica
        self.replicas: list[Replica] = []  # those that are ready
        # Why only a restart of the router can help, if that is so. Liveness fails while it is set.
        self.needs_restart: str | None = None
        self.changed = asyncio.Event()
        self.adapters = AdapterRegistry(
            options.adapters, model_id, lambda: [replica.adapter_sync for replica in self.replicas]
        )
        self._options, self._tokenizer, self._notify = options, tokenizer, notify
        self._id = secrets.token_hex(8)
        self._metrics = telemetry.metrics
        self._settings = pb.Allocate(
            router=self._id,
            reduce_dtype=options.reduce_dtype,
            max_top_logprobs=options.max_top_logprobs,
            otlp_endpoint=telemetry.options.endpoint or "",
            otlp_service=f"{telemetry.options.service}-shard",
        )
        self._past: Counter[str] = Counter()
        self._stranded: list[Generation] = []  # while no replica is ready, or large enough
        self._too_long: dict[Generation, asyncio.TimerHandle] = {}  # those, and their deadlines
        self._blocked_since: float | None = None
        self._unreachable: list[str] = []
        self._deadline: asyncio.TimerHandle | None = None
        # Not an error to raise again, which would keep every refused request in its traceback.
        self._refusal: str | None = None
        self._tasks = asyncio.TaskGroup()
        self._discovery = Discovery(
            options.shards,
            options.credentials,
            self._id,
            lambda info: objection(info, tokenizer, self._settled),
            self._start,
        )

    def __len__(self) -> int:
        return len(self._stranded) + sum(len(replica.scheduler) for replica in self.replicas)

    @property
    def unready(self) -> str | None:
        if self.replicas:
            return None
        reasons = (problem.reason for problem in self._discovery.problems)
        return "; ".join(reasons) or "the shards are starting"

    def totals(self) -> Counter[str]:
        totals = self._past.copy()
        for replica in self.replicas:
            totals.update(replica.totals)
        return totals

    async def run(self) -> None:
        async with self._tasks:
            while True:
                await self._discovery.look()
                self._report_unreachable()
                await self._give_up_if_blocked()
                await self._discovery.pause()

    def _report_unreachable(self) -> None:
        absent = (p for p in self._discovery.problems if p.kind is ProblemKind.ABSENT)
        unreachable = sorted(str(shard.address) for problem in absent for shard in problem.shards)
        if unreachable != self._unreachable:
            self._unreachable = unreachable
            self._notify("unreachable", unreachable=unreachable)

    async def _give_up_if_blocked(self) -> None:
        """The one way out of every state in which shards answer, and yet no replica forms."""
        reasons = [problem.reason for problem in self._discovery.problems if problem.kind.blocks]
        now, seconds = time.monotonic(), self._options.recovery_timeout
        if self.replicas or not reasons:
            self._blocked_since = None
        elif self._blocked_since is None:
            self._blocked_since = now
        if self._blocked_since is None or now - self._blocked_since < seconds:
            return self._set_needs_restart(None)
        cause = f"no replica could form for {seconds:g} s (--recovery-timeout): "
        cause += "; ".join(reasons)
        if self.needs_restart and now - self._blocked_since >= seconds + _DYING_SECONDS:
            self.refuse_all(cause)
            await self._discovery.tell_shards(giving_up=True)
            raise StartupError(cause)
        self._set_needs_restart(cause)

    def _set_needs_restart(self, cause: str | None) -> None:
        if cause != self.needs_restart:
            self.needs_restart = cause
            self.changed.set()

    def submit(self, generations: Iterable[Generation]) -> None:
        if self._refusal:
            raise RequestError(ErrorKind.UNAVAILABLE, self._refusal)
        if not self.replicas:
            self._stranded += generations
            return
        previous: Generation | None = None
        replica: Replica | None = None
        for generation in generations:
            # Choices stay together, to share their prompt's pages.
            is_sibling = previous and generation.sibling and generation.job is previous.job
            if not (is_sibling and replica and replica.can_extend(generation)):
                replica = self._best_for(generation)
            if replica:
                self._cancel_wait(generation)
                replica.add(generation)
            else:
                self._wait_for_memory(generation)
            previous = generation

    def _best_for(self, generation: Generation) -> Replica | None:
        def cost(replica: Replica) -> int:
            scheduler = replica.scheduler
            return len(scheduler) * _TOKENS_PER_REQUEST - scheduler.num_hit_tokens(
                generation.sequence
            )

        large_enough = (replica for replica in self.replicas if replica.can_extend(generation))
        return min(large_enough, key=cost, default=None)

    def _wait_for_memory(self, generation: Generation) -> None:
        """For a request that was accepted when some replica had a larger KV cache than any now."""
        self._stranded.append(generation)
        if generation not in self._too_long:
            seconds = self._options.recovery_timeout
            error = RequestError(
                ErrorKind.UNAVAILABLE,
                f"the shards have lost memory, and within {seconds:g} s no replica had room for "
                f"more than this request's {len(generation.tokens)} tokens",
            )
            loop = asyncio.get_running_loop()
            self._too_long[generation] = loop.call_later(seconds, generation.fail, error)

    def _cancel_wait(self, generation: Generation) -> None:
        if deadline := self._too_long.pop(generation, None):
            deadline.cancel()

    def _move_outgrown(self, replica: Replica) -> None:
        """The scheduler needs every sequence to fit the replica's cache alone."""
        for generation in [
            s.owner for s in replica.scheduler.running if not replica.can_extend(s.owner)
        ]:
            replica.remove(generation)
            self.submit([generation])

    def withdraw(self, generation: Generation) -> None:
        for replica in self.replicas:
            if generation.sequence in replica.scheduler:
                return replica.remove(generation)
        self._stranded.remove(generation)
        self._cancel_wait(generation)

    def refuse_all(self, reason: str) -> None:
        """Fails the open requests, and new ones until a replica becomes ready."""
        self._refusal = reason
        held = [
            s.owner for r in self.replicas for s in (*r.scheduler.running, *r.scheduler.waiting)
        ]
        for generation in held + self._stranded:
            generation.fail(RequestError(ErrorKind.UNAVAILABLE, reason))

    def _start(self, shards: list[Shard]) -> None:
        if self._settled is None:
            self.model_info = self._settled = ModelInfo.settle(
                shards, self._options.limits, self._tokenizer, self.adapters.memory_bytes
            )
            self._metrics.settle(self._settled.limits)
        self._tasks.create_task(self._serve(shards, self._settled))

    async def _serve(self, shards: list[Shard], served: ModelInfo) -> None:
        replica = Replica(
            shards, served, self.adapters, self._options.heartbeat_timeout, self._metrics
        )

        def on_step() -> None:
            if replica.pipeline.num_steps == 1:
                self._progressed(replica)
            if replica.is_reduced:
                self._move_outgrown(replica)

        try:
            lost = await replica.run(self._settings, lambda: self._enlist(replica, served), on_step)
            was_ready = replica in self.replicas
            if was_ready:
                self._recover(replica, lost)
            self._notify("lost", reason=str(lost), hung=[str(s.address) for s in lost.hung])
            if not was_ready:
                await asyncio.sleep(1)
        finally:
            await asyncio.gather(*(shard.close() for shard in shards))
        self._discovery.give_back(shards, None if was_ready else str(lost))

    def _progressed(self, replica: Replica) -> None:
        self._notify("progress", progressed=[str(shard.address) for shard in replica.shards])

    def _enlist(self, replica: Replica, served: ModelInfo) -> None:
        info = replica.shards[0].info
        if self._past["recoveries"] or self.replicas:
            log.info("replica %r is ready", info.replica)
        if (info.kernels, info.proportions) != (served.info.kernels, served.info.proportions):
            log.warning(
                "replica %r has other kernels or another split than the first, so its logits "
                "differ in their last bits, and a seeded reply may too",
                info.replica,
            )
        if replica.limits.blocks < served.limits.blocks:
            log.warning(
                "replica %r has less free memory than the first had: its KV cache holds %d tokens, "
                "not %d, and a request up to %d",
                info.replica,
                replica.limits.kv_cache_tokens,
                served.limits.kv_cache_tokens,
                replica.limits.longest_in_cache,
            )
        self.replicas.append(replica)
        self._discovery.started(replica.shards)
        self._blocked_since = self.needs_restart = None
        self._update_limits()
        if self._deadline:
            self._deadline.cancel()
        stranded, self._stranded, self._refusal = self._stranded, [], None
        self.submit(stranded)
        self.changed.set()

    def _update_limits(self) -> None:
        """New requests are checked against these, and `Info` reports them."""
        if self.model_info and self.replicas:
            largest = max(self.replicas, key=lambda replica: replica.limits.blocks)
            self.model_info = replace(self.model_info, limits=largest.limits)

    def _recover(self, replica: Replica, lost: ReplicaLost) -> None:
        is_fault = not isinstance(lost, ReplicaGrows)
        if is_fault and (culprit := blame(replica.pipeline.in_flight)):
            log.error("a request is failed, as it brings its replica down even when it runs alone")
            culprit.owner.fail(
                RequestError(ErrorKind.FAILED, "this request makes the model's shards fail")
            )
            self._progressed(replica)
        self.replicas.remove(replica)
        self._update_limits()
        self._past.update(replica.totals, recoveries=int(is_fault))
        generations = [sequence.owner for sequence in replica.scheduler.remove_all()]
        log.log(
            logging.WARNING if is_fault else logging.INFO,
            "a replica %s (%s); %d requests will be computed again",
            "is lost" if is_fault else "pauses to grow its KV cache",
            lost,
            len(generations),
        )
        if generations:
            self.submit(generations)
        if not self.replicas:
            seconds = self._options.recovery_timeout
            reason = f"no replica came back within {seconds:g} s ({lost})"
            self._deadline = asyncio.get_running_loop().call_later(
                seconds, lambda: self.refuse_all(f"{reason}: {self.unready}")
            )
        self.changed.set()
