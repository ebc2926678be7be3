"""Restarts one model's shards when they die or hang, up to --max-restarts times in a row.

Every wait here has a deadline, and none of them runs out while `serve` itself is suspended.
docs/recovery.md lists the states.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardline._launcher.child import HEALTHY_SECONDS, STOP_SECONDS, Child, restart_delay
from shardline._launcher.watchdogs import stall_seconds
from shardline_proto import scratch
from shardline_router.runtime import awake, log_label

# How long a starting shard may go without a heartbeat. Importing torch from a cold disk can hold
# the GIL for seconds.
_LOADING_SILENCE_SECONDS = 30.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelLaunch:
    name: str
    path: Path
    generates: bool  # Only such a model has a KV cache.
    router_flags: Mapping[str, object]  # without those of the whole server
    shard_flags: Mapping[str, object]
    num_shard: int
    replicas: int
    max_restarts: int
    gpus: Sequence[int]  # Its shards take these in turn. Empty if they run on the CPU.
    environment: Mapping[str, str]
    memory_divisor: int | None
    origin: Any  # for the command line's own use


@dataclass
class _Shard:
    replica: int
    rank: int
    address: str
    child: Child | None = None
    loaded: bool = False
    unreachable: bool = False  # according to the router's last report
    killed_as_unreachable: bool = False
    failures: int = 0  # since its replica last finished a step

    def __str__(self) -> str:
        return f"shard {self.rank} of replica {self.replica}"


class ModelShards:
    """A shard that fails before its model has first been ready fails the model. After that it is
    restarted, and a replica is given up only when one of its shards runs out of restarts."""

    def __init__(
        self,
        launch: ModelLaunch,
        number: int,
        label: str,
        sockets: scratch.HeldFolder,
        heartbeat_timeout: float,
        on_failure: Callable[["ModelShards"], None],
    ) -> None:
        """`number` tells the model from all others, past and present. `label` is for the log."""
        self.launch, self.number, self._label = launch, number, label
        self._sockets, self._heartbeat_timeout = sockets, heartbeat_timeout
        prefix = f"unix:{sockets.path}/" + f"{number}-" * bool(number)
        self._shards = [
            _Shard(replica, rank, f"{prefix}{replica}-{rank}")
            for replica in range(launch.replicas)
            for rank in range(launch.num_shard)
        ]
        self._live_replicas = set(range(launch.replicas))
        self._on_failure, self._divisor = on_failure, 1
        self._tasks: list[asyncio.Task[None]] = []
        self.failure: str | None = None
        self.is_stopped = False
        self.settled = asyncio.Event()  # once all shards have loaded, or the model has failed
        self.served = asyncio.Event()  # once the router has had a replica of it ready

    @property
    def has_served(self) -> bool:
        return self.served.is_set()

    @property
    def router_flags(self) -> dict[str, object]:
        addresses = ",".join(shard.address for shard in self._shards)
        return {**self.launch.router_flags, "shards": addresses}

    def start(self, tasks: asyncio.TaskGroup, divisor: int) -> None:
        """The shards will size their caches for 1/`divisor` of the free memory."""
        self._divisor = divisor
        token = log_label.model.set(lambda: self._label)
        for watch in (self._keep_running, self._kill_if_unreachable):
            self._tasks += [tasks.create_task(watch(shard)) for shard in self._shards]
        log_label.model.reset(token)

    async def stop(self) -> None:
        """Kills the shards, which hold nothing worth saving."""
        self.is_stopped = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*(shard.child.end() for shard in self._shards if shard.child))
        self._remove_sockets()

    def _remove_sockets(self) -> None:
        for shard in self._shards:
            with contextlib.suppress(OSError):
                Path(shard.address.removeprefix("unix:")).unlink()

    def on_router_message(self, message: dict[str, Any]) -> None:
        if message["event"] == "ready":
            self.served.set()
            if self.launch.gpus:
                # By the time of a restart, what is free is this model's own part and the spare one.
                self._divisor = min(self._divisor, 2)
        elif message["event"] == "lost" and not self.has_served:
            self._fail(message["reason"])
        for shard in self._shards:
            if shard.address in message.get("progressed", ()):
                shard.failures = 0
            if "unreachable" in message:
                shard.unreachable = shard.address in message["unreachable"]
            # If the shard is still loading, the process that hung has already been replaced.
            if shard.address in message.get("hung", ()) and shard.child and shard.loaded:
                shard.child.kill("hung")

    def forget_router(self) -> None:
        for shard in self._shards:
            shard.unreachable = False

    async def _keep_running(self, shard: _Shard) -> None:
        while shard.replica in self._live_replicas:
            started = time.monotonic()
            try:
                self._sockets.ensure()
                shard.child = child = await Child.start(
                    "shard", self._flags(shard), self.launch.environment
                )
            except OSError as error:
                cause, first_cause, healthy = f"could not be started: {error}", None, False
            else:
                await self._follow_shard(shard, child)
                lasted = time.monotonic() - started > HEALTHY_SECONDS
                healthy = lasted and shard.loaded and not shard.killed_as_unreachable
                shard.loaded = shard.killed_as_unreachable = False
                cause, first_cause = await child.end(STOP_SECONDS), child.error
            if not self.has_served:
                return self._fail(first_cause or f"{shard} {cause}")
            shard.failures = 1 if healthy else shard.failures + 1
            if shard.failures > self.launch.max_restarts:
                restarts = self.launch.max_restarts
                return self._abandon(
                    shard.replica, f"{shard} {cause}, and --max-restarts ({restarts}) is used up"
                )
            delay = restart_delay(shard.failures)
            if shard.replica in self._live_replicas:
                log.warning("%s %s; restarting it in %g s", shard, cause, delay)
                await asyncio.sleep(delay)

    def _flags(self, shard: _Shard) -> dict[str, object]:
        index, devices = self._shards.index(shard), len(self.launch.gpus) or 1
        neighbours = len(range(index % devices, len(self._shards), devices))
        divisor = self.launch.memory_divisor or self._divisor
        return {
            **self.launch.shard_flags,
            "listen": shard.address,
            "replica_name": shard.replica,
            "rank": shard.rank,
            # It counts only this model's shards, so a model that is busy alone has every core.
            "host_share": f"{index + 1}/{len(self._shards)}",
            "shards_per_gpu": neighbours * divisor if divisor > 1 else None,
            "log_label": self._label or None,
        }

    async def _follow_shard(self, shard: _Shard, child: Child) -> None:
        """Kills a shard whose heartbeats stop. The router watches a shard only while it serves."""
        timeout = self._heartbeat_timeout
        try:
            while message := await awake.wait_for(
                child.receive(), timeout if shard.loaded else max(timeout, _LOADING_SILENCE_SECONDS)
            ):
                shard.loaded |= message["event"] == "ready"
                if all(shard.loaded for shard in self._shards):
                    self.settled.set()
        except TimeoutError:
            child.kill("hung")

    async def _kill_if_unreachable(self, shard: _Shard) -> None:
        """A shard may be loaded and send heartbeats, and yet not answer on its socket."""
        seconds, misses = stall_seconds(self._heartbeat_timeout), 0
        while True:
            await asyncio.sleep(seconds / awake.CHECKS)
            misses = misses + 1 if shard.loaded and shard.unreachable else 0
            if misses > awake.CHECKS and shard.child:
                shard.killed_as_unreachable = True
                shard.child.kill(f"did not answer the router for {seconds:g} s")

    def _abandon(self, replica: int, reason: str) -> None:
        self._live_replicas.discard(replica)
        if not self._live_replicas:
            return self._fail(reason)
        log.error("%s; going on without that replica", reason)
        for shard in self._shards:
            if shard.replica == replica and shard.child:
                shard.child.kill("was stopped")

    def _fail(self, reason: str) -> None:
        if not self.failure:
            self.failure = reason
            self.settled.set()
            self._on_failure(self)
