"""Forms replicas from the shards that it finds, and recovers when one is lost."""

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
from shardline_router.replicas.base import BaseReplica, ReplicaHandedOver
from shardline_router.replicas.blame import blame
from shardline_router.replicas.discovery import Discovery
from shardline_router.replicas.dispatcher import Dispatcher
from shardline_router.replicas.handovers import Handovers
from shardline_router.replicas.handshake import (
    ModelInfo,
    ProblemKind,
    instances,
    refusal_reason,
    sums_alike,
)
from shardline_router.replicas.pool_queue import PoolQueue
from shardline_router.replicas.pooling import PoolingReplica
from shardline_router.replicas.replica import Replica, ReplicaGrows
from shardline_router.replicas.session import ReplicaLost, ReplicaTaken
from shardline_router.replicas.shard import Shard
from shardline_router.scheduling.sizing import LimitFlags
from shardline_router.telemetry.calls import Telemetry
from shardline_router.text.tokenizer import Tokenizer

# How long the router fails its liveness check before it exits, so that a probe can read the cause.
_DYING_SECONDS = 5
_TOTALS = (
    "steps", "preemptions", "recoveries", "handovers", "adapter_swaps",
    "host_restored_tokens", "disk_restored_tokens", "saved_blocks", "failed_restores",
)  # fmt: skip
_STANDBY = "this router stands by, as other routers hold the replicas"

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
    """Tells the launcher which shards are `hung` or `unreachable`, or have `progressed`."""

    def __call__(self, event: str, **details: Any) -> None: ...


class ReplicaPool:
    """The engine's view of all replicas. `run` must be running for any to form.

    A generation goes to `submit`, and a pooling call to `pool_queue`. Either survives the loss of
    its replica: it continues on another, or waits for one up to the recovery timeout. `changed` is
    set when readiness, `is_standby` or `needs_restart` changes.
    """

    def __init__(
        self,
        options: PoolOptions,
        model_id: str,
        tokenizer: Tokenizer,
        telemetry: Telemetry,
        notify: Notify,
    ) -> None:
        self.model_info: ModelInfo | None = None  # with the limits of the largest ready replica
        self._first_model_info: ModelInfo | None = None  # with the limits of the first replica
        self._dispatcher = Dispatcher(options.recovery_timeout)
        self.pool_queue = PoolQueue()
        self.replicas: list[BaseReplica] = []  # those that are ready
        # Why only a restart of the router can help, if that is so. Liveness fails while it is set.
        self.needs_restart: str | None = None
        self.is_standby = False  # It has no replica, and none is due to it from another router.
        self.changed = asyncio.Event()
        self.adapters = AdapterRegistry(
            options.adapters,
            model_id,
            lambda: [replica.adapter_sync for replica in self._dispatcher.replicas],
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
        self._past_totals: Counter[str] = Counter()  # of the replicas that were lost
        self._last_lost: frozenset[str] = frozenset()  # the instance ids of that replica's shards
        self._blocked_since: float | None = None
        self._unreachable: list[str] = []
        self._recovery_deadline: asyncio.TimerHandle | None = None  # while no replica is ready
        self._tasks = asyncio.TaskGroup()
        self._discovery = Discovery(
            options.shards,
            options.credentials,
            self._id,
            lambda info: refusal_reason(info, tokenizer, self._first_model_info),
            self._start,
            lambda: len(self) > 0,
        )
        self._fleet = self._discovery.fleet
        self._handovers = Handovers(self._fleet, self.replicas)

    def __len__(self) -> int:
        return len(self._dispatcher) + len(self.pool_queue)

    def submit(self, generations: Iterable[Generation]) -> None:
        """Runs them, now or once a replica is ready. Raises RequestError after `refuse_all`."""
        self._dispatcher.submit(generations)

    def withdraw(self, generation: Generation) -> None:
        """Takes out a generation that was submitted, and has not finished by itself."""
        self._dispatcher.withdraw(generation)

    def refuse_all(self, reason: str) -> None:
        """Fails the open requests, and also new ones until a replica becomes ready."""
        self._dispatcher.refuse_all(reason)
        self.pool_queue.refuse_all(reason)

    def drain(self, has_open_requests: bool) -> None:
        """Gives other routers the replicas that the open requests do not need. Call it again as
        they end. From the first call on, the pool takes a replica only if they have none."""
        self._discovery.is_draining = True
        self._discovery.publish()
        self._handovers.drain(has_open_requests)

    async def flush(self) -> None:
        """Lets the replicas save their caches. Call it before a planned `close`."""
        await asyncio.gather(
            *(r.ended.wait() if r.leaving.is_set() else r.flush() for r in self.replicas)
        )

    async def close(self, reason: str) -> None:
        """Fails what is still open, and frees all that the pool holds. The shards then serve any
        other router. Call it once the task of `run` has been cancelled and has ended."""
        self.refuse_all(reason)
        if self._recovery_deadline:
            self._recovery_deadline.cancel()
        for replica in self.replicas:
            self._past_totals.update(replica.totals)
        self.replicas.clear()
        self._dispatcher.replicas.clear()
        await self._discovery.close()
        self.adapters.close()

    @property
    def unready(self) -> str | None:
        """Why no replica is ready, or None if one is."""
        if self.replicas:
            return None
        reasons = [problem.reason for problem in self._discovery.problems]
        return "; ".join([_STANDBY] * self.is_standby + reasons) or "the shards are starting"

    @property
    def is_shared(self) -> bool:
        """Whether other routers use this model's shards, as far as this one last knew."""
        return self._fleet.is_shared

    @property
    def referral(self) -> str | None:
        """Why a new request should go to another router, and not wait here for a replica."""
        if self.replicas or all(p.kind is not ProblemKind.BUSY for p in self._discovery.problems):
            return None
        return f"not ready: {self.unready}; try another router"

    @property
    def lasting_problems(self) -> list[str]:
        """Why shards that answer are in no replica, where waiting will not help."""
        return [problem.reason for problem in self._discovery.problems if problem.kind.is_lasting]

    @property
    def is_deterministic(self) -> bool:
        """Whether a seeded reply has the same bits under any load, on every ready replica."""
        if self.model_info is None:
            return False
        first = self.model_info.info
        alike = all(sums_alike(replica.shards[0].info, first) for replica in self.replicas)
        return alike and (first.deterministic or first.kernels.startswith("cpu"))

    def totals(self) -> Counter[str]:
        totals = self._past_totals.copy()
        for replica in self.replicas:
            totals.update(replica.totals)
        return totals

    def load(self) -> dict[str, float]:
        """The figures that the metrics and `Info` report, over all replicas."""
        schedulers = [replica.scheduler for replica in self._dispatcher.replicas]
        running = [sequence for scheduler in schedulers for sequence in scheduler.running]
        pools = [scheduler.kv_cache.pool for scheduler in schedulers]
        blocks, used = sum(pool.size for pool in pools), sum(pool.in_use for pool in pools)
        totals = self.totals()
        return {
            "running_requests": len(running) + self.pool_queue.num_running,
            "promised_tokens": sum(sequence.max_length for sequence in running),
            "kv_tokens": blocks and self.replicas[0].limits.tokens_in(blocks),
            "kv_tokens_in_use": used and self.replicas[0].limits.tokens_in(used),
            "kv_usage": used and used / blocks,
            "ready_replicas": len(self.replicas),
            "peer_routers": len(self._fleet.peers),
            **{key: totals[key] for key in _TOTALS},
        }

    async def run(self) -> None:
        async with self._tasks:
            while True:
                await self._discovery.look()
                if self._discovery.is_settled and self._handovers.is_settled:
                    self._share()
                if self._discovery.is_cut_off and self.is_shared:
                    # The other routers probably hold the replicas by now, so clients should move.
                    self.refuse_all("this router cannot reach its shards; try another router")
                self._report_unreachable()
                await self._give_up_if_blocked()
                await self._discovery.pause()

    def _share(self) -> None:
        """Hands a replica over if this router has too many, or stands by if there are too few."""
        is_due, theirs = self._handovers.even_out(), self._handovers.shards_of_peers
        is_standby = bool(theirs) and not self._fleet.state.num_replicas and not is_due
        if is_standby and not theirs.isdisjoint(self._last_lost):
            # The open requests would wait in vain, whereas their clients can go to that router.
            self.refuse_all("another router has taken over this one's replica")
            self._last_lost = frozenset()
        if is_standby != self.is_standby:
            self.is_standby = is_standby
            self.changed.set()
            if is_standby:
                log.info(_STANDBY)

    def _report_unreachable(self) -> None:
        absent = (p for p in self._discovery.problems if p.kind is ProblemKind.ABSENT)
        unreachable = sorted(str(shard.address) for problem in absent for shard in problem.shards)
        if unreachable != self._unreachable:
            self._unreachable = unreachable
            self._notify("unreachable", unreachable=unreachable)

    async def _give_up_if_blocked(self) -> None:
        """Ends the router if shards answer, but no replica forms within the recovery timeout. A new
        router may accept shards that this one must refuse, such as those with new weights."""
        reasons = self.lasting_problems
        now, seconds = time.monotonic(), self._options.recovery_timeout
        if self.replicas or self.is_standby or not reasons:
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

    def _start(self, shards: list[Shard]) -> None:
        """Starts a replica on these shards. The first one settles the model and the limits."""
        if self._first_model_info is None:
            self.model_info = self._first_model_info = ModelInfo.settle(
                shards, self._options.limits, self._tokenizer, self.adapters.memory_bytes
            )
            self._metrics.settle(self._first_model_info.limits)
        self.is_standby = False
        self._tasks.create_task(self._serve(shards, self._first_model_info))

    async def _serve(self, shards: list[Shard], model_info: ModelInfo) -> None:
        timeout = self._options.heartbeat_timeout
        replica = (
            PoolingReplica(shards, model_info, self.pool_queue, timeout, self._metrics)
            if model_info.pooling
            else Replica(shards, model_info, self.adapters, timeout, self._metrics)
        )

        def on_step() -> None:
            if replica.activity.num_steps == 1:
                self._report_progress(replica)
            if isinstance(replica, Replica) and replica.is_reduced:
                self._dispatcher.move_outgrown(replica)

        try:
            lost = await replica.run(
                self._settings, lambda: self._on_ready(replica, model_info), on_step
            )
            was_ready, self._last_lost = replica in self.replicas, instances(shards)
            if was_ready:
                self._recover(replica, lost)
            if not isinstance(lost, ReplicaTaken | ReplicaHandedOver):
                self._notify("lost", reason=str(lost), hung=[str(s.address) for s in lost.hung])
                if not was_ready:
                    self._discovery.failed(shards, str(lost))
                    if self.is_shared and not self.replicas:  # The others now get the first claim.
                        self.refuse_all(f"a replica could not start ({lost}); try another router")
                    await asyncio.sleep(1)
        finally:
            await asyncio.gather(*(shard.close() for shard in shards))
        self._discovery.release(shards)

    def _report_progress(self, replica: BaseReplica) -> None:
        self._notify("progress", progressed=[str(shard.address) for shard in replica.shards])

    def _on_ready(self, replica: BaseReplica, model_info: ModelInfo) -> None:
        if self._past_totals["recoveries"] or self.replicas or self._fleet.peers:
            log.info("replica %r is ready", replica.shards[0].info.replica)
        _warn_of_shortcomings(replica, model_info)
        self._discovery.started(replica.shards)
        self._blocked_since = self.needs_restart = None
        if self._recovery_deadline:
            self._recovery_deadline.cancel()
        self.replicas.append(replica)
        self.pool_queue.refusal = None
        if isinstance(replica, Replica):
            self._dispatcher.add_replica(replica)
        self._update_limits()
        self.changed.set()

    def _update_limits(self) -> None:
        """New requests are checked against the largest ready replica, which `Info` reports."""
        if self.model_info and self.replicas:
            largest = max(self.replicas, key=lambda replica: replica.limits.blocks)
            self.model_info = replace(self.model_info, limits=largest.limits)

    def _recover(self, replica: Replica | PoolingReplica, lost: ReplicaLost) -> None:
        """Moves a lost replica's requests elsewhere, but fails one that keeps crashing shards."""
        is_handover = isinstance(lost, ReplicaHandedOver)
        is_fault = not (is_handover or isinstance(lost, ReplicaGrows))
        error = RequestError(ErrorKind.FAILED, "this request makes the model's shards fail")
        if isinstance(replica, PoolingReplica):
            num_moved = len({call for step in replica.in_flight for call, _ in step})
            has_culprit = is_fault and self.pool_queue.requeue(replica.in_flight, error)
        else:
            culprit = blame(replica.pipeline.in_flight) if is_fault else None
            if culprit:
                culprit.owner.fail(error)
            has_culprit, num_moved = bool(culprit), self._dispatcher.remove_replica(replica)
        if has_culprit:
            log.error("a request is failed, as it brings its replica down even when it runs alone")
            self._report_progress(replica)
        self._past_totals.update(
            replica.totals, recoveries=int(is_fault), handovers=int(is_handover)
        )
        self.replicas.remove(replica)
        self._update_limits()
        planned = "is handed over" if is_handover else "pauses to grow its KV cache"
        log.log(
            logging.WARNING if is_fault else logging.INFO,
            "a replica %s (%s); %d requests will be computed again",
            "is lost" if is_fault else planned,
            lost,
            num_moved,
        )
        if not self.replicas:
            seconds = self._options.recovery_timeout
            reason = f"no replica came back within {seconds:g} s ({lost})"
            self._recovery_deadline = asyncio.get_running_loop().call_later(
                seconds, lambda: self.refuse_all(f"{reason}: {self.unready}")
            )
        self.changed.set()


def _warn_of_shortcomings(replica: BaseReplica, model_info: ModelInfo) -> None:
    info, first = replica.shards[0].info, model_info.info
    if not sums_alike(info, first):
        log.warning(
            "replica %r has other kernels or another split than the first, so its logits "
            "differ in their last bits, and a seeded reply may too",
            info.replica,
        )
    if replica.shares_a_gpu:
        log.warning(
            "SLOW: shards of replica %r share a GPU, so they use gloo and no CUDA graphs; "
            "one shard on each GPU is faster",
            info.replica,
        )
    if replica.limits.blocks < model_info.limits.blocks:
        log.warning(
            "replica %r has less free memory than the first had: its KV cache holds %d tokens, "
            "not %d, and a request up to %d",
            info.replica,
            replica.limits.kv_cache_tokens,
            model_info.limits.kv_cache_tokens,
            replica.limits.longest_in_cache,
        )
