"""Routes each request to a replica, and to another when that one is lost."""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from shardline_proto import shard_pb2 as pb
from shardline_proto.link import Address, Credentials
from shardline_router.adapters.registry import AdapterOptions, Registry
from shardline_router.errors import Kind, RequestError
from shardline_router.generation import Generation
from shardline_router.replicas.blame import blame
from shardline_router.replicas.discovery import Discovery
from shardline_router.replicas.handshake import Served, objection
from shardline_router.replicas.replica import Replica, ReplicaLost
from shardline_router.replicas.shard import Shard
from shardline_router.sizing import LimitFlags
from shardline_router.telemetry.calls import Telemetry
from shardline_router.text.tokenizer import Tokenizer

# A cached prefix draws a request to a busier replica if it saves this much per request there.
_TOKENS_PER_REQUEST = 64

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
    """Tells whoever can restart shards which ones are `hung`, or have `progressed`."""

    def __call__(self, event: str, **details: Any) -> None: ...


class Pool:
    def __init__(
        self,
        options: PoolOptions,
        model_id: str,
        tokenizer: Tokenizer,
        telemetry: Telemetry,
        notify: Notify,
    ) -> None:
        self.served: Served | None = None
        self.replicas: list[Replica] = []  # those that are ready
        # Why only a restart of the router can help, if that is so. Liveness fails while it is set.
        self.needs_restart: str | None = None
        self.changed = asyncio.Event()
        self.adapters = Registry(options.adapters, model_id, lambda: self.replicas)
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
        self._stranded: list[Generation] = []  # while no replica is ready
        self._deadline: asyncio.TimerHandle | None = None
        self._refusal: RequestError | None = None
        self._tasks = asyncio.TaskGroup()
        self._discovery = Discovery(
            options.shards,
            options.credentials,
            lambda info: objection(info, self._id, tokenizer, self.served),
            self._start,
        )

    def __len__(self) -> int:
        return len(self._stranded) + sum(len(replica.scheduler) for replica in self.replicas)

    @property
    def unready(self) -> str | None:
        if self.replicas:
            return None
        return "; ".join(self._discovery.problems) or "the shards are starting"

    def totals(self) -> Counter[str]:
        totals = self._past.copy()
        for replica in self.replicas:
            totals.update(replica.totals)
        return totals

    async def run(self) -> None:
        async with self._tasks:
            await self._discovery.run()

    def submit(self, generations: Iterable[Generation]) -> None:
        if self._refusal:
            raise self._refusal
        if not self.replicas:
            self._stranded += generations
            return
        previous = None
        for generation in generations:
            # Choices stay together, to share their prompt's pages.
            if not (previous and generation.sibling and generation.job is previous.job):
                replica = self._best_for(generation)
            replica.add(previous := generation)

    def _best_for(self, generation: Generation) -> Replica:
        def cost(replica: Replica) -> int:
            scheduler = replica.scheduler
            return len(scheduler) * _TOKENS_PER_REQUEST - scheduler.cached_tokens(generation)

        return min(self.replicas, key=cost)

    def withdraw(self, generation: Generation) -> None:
        for replica in self.replicas:
            if generation in replica.scheduler:
                return replica.remove(generation)
        self._stranded.remove(generation)

    def refuse_all(self, reason: str) -> None:
        """Fails the open requests, and new ones until a replica becomes ready."""
        self._refusal = error = RequestError(Kind.UNAVAILABLE, reason)
        held = [g for r in self.replicas for g in (*r.scheduler.running, *r.scheduler.waiting)]
        for generation in held + self._stranded:
            generation.job.fail(error)

    def _start(self, shards: list[Shard]) -> None:
        if self.served is None:
            self.served = Served.settle(
                shards, self._options.limits, self._tokenizer, self.adapters.memory_bytes
            )
            self._metrics.settle(self.served.limits)
        self._tasks.create_task(self._serve(shards, self.served))

    async def _serve(self, shards: list[Shard], served: Served) -> None:
        replica = Replica(
            shards, served, self.adapters, self._options.heartbeat_timeout, self._metrics
        )

        def on_step() -> None:
            if replica.steps == 1:
                self._progressed(replica)

        try:
            lost = await replica.run(self._settings, lambda: self._enlist(replica, served), on_step)
            was_ready = replica in self.replicas
            if was_ready:
                self._recover(replica, lost)
            self._notify("lost", reason=str(lost), hung=[str(s.address) for s in lost.hung])
            if not was_ready:
                log.warning("a replica could not start: %s", lost)
                await asyncio.sleep(1)
        finally:
            await asyncio.gather(*(shard.close() for shard in shards))
        self._discovery.give_back(shards)

    def _progressed(self, replica: Replica) -> None:
        self._notify("progress", progressed=[str(shard.address) for shard in replica.shards])

    def _enlist(self, replica: Replica, served: Served) -> None:
        info = replica.shards[0].info
        if self._past["recoveries"] or self.replicas:
            log.info("replica %r is ready", info.replica)
        if (info.kernels, info.proportions) != (served.info.kernels, served.info.proportions):
            log.warning(
                "replica %r has other kernels or another split than the first, so its "
                "logits differ "
                "in their last bits, and a seeded reply may too",
                info.replica,
            )
        self.replicas.append(replica)
        if self._deadline:
            self._deadline.cancel()
        stranded, self._stranded, self._refusal = self._stranded, [], None
        self.submit(stranded)
        self.changed.set()

    def _recover(self, replica: Replica, lost: ReplicaLost) -> None:
        if culprit := blame(replica.in_flight):
            log.error("a request is failed, as it brings its replica down even when it runs alone")
            culprit.job.fail(
                RequestError(Kind.FAILED, "this request makes the model's shards fail")
            )
            self._progressed(replica)
        self.replicas.remove(replica)
        self._past.update(replica.totals, recoveries=1)
        generations = replica.scheduler.evacuate()
        log.warning(
            "a replica is lost (%s); %d requests will be computed again", lost, len(generations)
        )
        if generations:
            self.submit(generations)
        if not self.replicas:
            seconds = self._options.recovery_timeout
            reason = f"no replica came back within {seconds:g} s ({lost})"
            self._deadline = asyncio.get_running_loop().call_later(seconds, self.refuse_all, reason)
        self.changed.set()
