"""Restarts shards that die or hang, with back-off, until it no longer helps."""

import asyncio
import logging
import signal
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass

from shardline._errors import CommandError
from shardline._launcher.child import Child

_LOADING_SILENCE = 30.0  # importing torch from a cold disk can hold the GIL for seconds
_HEALTHY_SECONDS = 60  # an idle shard that lasts this long counts as having made progress
_STOP_SECONDS = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    router_flags: Mapping[str, object]
    shard_flags: Mapping[str, object]
    num_shard: int
    replicas: int
    max_restarts: int
    heartbeat_timeout: float


@dataclass
class _Shard:
    replica: int
    rank: int
    address: str
    child: Child | None = None
    failures: int = 0  # since its replica last finished a step

    def __str__(self) -> str:
        return f"shard {self.rank} of replica {self.replica}"


class Supervisor:
    def __init__(self, launch: Launch, sockets: str) -> None:
        self._launch = launch
        self._shards = [
            _Shard(replica, rank, f"unix:{sockets}/{replica}-{rank}")
            for replica in range(launch.replicas)
            for rank in range(launch.num_shard)
        ]
        self._live_replicas = set(range(launch.replicas))
        self._has_served = self._signalled = False
        self._failure: str | None = None

    async def run(self) -> None:
        addresses = ",".join(shard.address for shard in self._shards)
        self._router = await Child.start(
            "router", {**self._launch.router_flags, "shards": addresses}
        )
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        async with asyncio.TaskGroup() as tasks:
            keepers = [tasks.create_task(self._keep(shard)) for shard in self._shards]
            await self._follow_router()
            for keeper in keepers:
                keeper.cancel()
        # Shards hold nothing worth saving.
        await asyncio.gather(*(shard.child.end() for shard in self._shards if shard.child))
        cause = await self._router.end(_STOP_SECONDS)
        if failure := self._failure or self._router.error:
            raise CommandError(failure)
        if not self._signalled and not self._router.succeeded:
            raise CommandError(f"the router {cause}")

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGTERM and not self._signalled:
            self._router.signal(number)
        else:
            self._stop("the server is stopping")
        self._signalled = True

    def _stop(self, reason: str) -> None:
        self._router.tell_to_stop(reason)
        asyncio.get_running_loop().call_later(_STOP_SECONDS, self._router.kill, "did not stop")

    def _give_up(self, reason: str) -> None:
        if not self._signalled:
            self._failure = self._failure or reason
        self._stop(reason)

    async def _follow_router(self) -> None:
        while message := await self._router.receive():
            if message["event"] == "ready":
                self._has_served = True
            elif message["event"] == "lost" and not self._has_served:
                self._give_up(message["reason"])
            for shard in self._shards:
                if shard.address in message.get("progressed", ()):
                    shard.failures = 0
                if shard.address in message.get("hung", ()) and shard.child:
                    shard.child.kill("hung")

    async def _keep(self, shard: _Shard) -> None:
        while shard.replica in self._live_replicas:
            started = time.monotonic()
            child, loaded = await self._run_once(shard)
            cause = await child.end(_STOP_SECONDS)
            if not self._has_served:
                return self._give_up(child.error or f"{shard} {cause}")
            healthy = loaded and time.monotonic() - started > _HEALTHY_SECONDS
            shard.failures = 1 if healthy else shard.failures + 1
            if shard.failures > self._launch.max_restarts:
                restarts = self._launch.max_restarts
                return self._abandon(
                    shard.replica, f"{shard} {cause}, and --max-restarts ({restarts}) is used up"
                )
            delay = min(0.25 * (2 ** (shard.failures - 1) - 1), 30)
            if shard.replica in self._live_replicas:
                log.warning("%s %s; restarting it in %g s", shard, cause, delay)
                await asyncio.sleep(delay)

    async def _run_once(self, shard: _Shard) -> tuple[Child, bool]:
        launch, index = self._launch, self._shards.index(shard)
        flags = {
            **launch.shard_flags,
            "listen": shard.address,
            "replica_name": shard.replica,
            "rank": shard.rank,
            "host_share": f"{index + 1}/{len(self._shards)}",
        }
        shard.child = child = await Child.start("shard", flags)
        # The router watches a shard only while it serves; this also covers the time between.
        loaded = False
        try:
            while True:
                silence = max(launch.heartbeat_timeout, 0 if loaded else _LOADING_SILENCE)
                if not (message := await asyncio.wait_for(child.receive(), silence)):
                    break
                loaded |= message["event"] == "ready"
        except TimeoutError:
            child.kill("hung")
        return child, loaded

    def _abandon(self, replica: int, reason: str) -> None:
        self._live_replicas.discard(replica)
        if not self._live_replicas:
            return self._give_up(reason)
        log.error("%s; going on without that replica", reason)
        for shard in self._shards:
            if shard.replica == replica and shard.child:
                shard.child.kill("was stopped")


def supervise(launch: Launch) -> None:
    with tempfile.TemporaryDirectory(prefix="shardline-") as sockets:
        asyncio.run(Supervisor(launch, sockets).run())
