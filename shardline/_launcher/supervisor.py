"""Restarts shards that die or hang, with back-off, up to --max-restarts times in a row.

Every wait here has a deadline, and none of them runs out while `serve` itself is suspended.
docs/recovery.md lists the states.
"""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardline._errors import CommandError
from shardline._launcher.child import Child
from shardline._launcher.watchdogs import stall_seconds
from shardline_proto import scratch
from shardline_router.runtime import awake

# How long a starting process may go without a heartbeat. Importing torch from a cold disk can hold
# the GIL for seconds. A router gets longer, because it is never restarted.
_LOADING_SILENCE_SECONDS = 30.0
_ROUTER_START_SILENCE_SECONDS = 120.0
_HEALTHY_SECONDS = 60  # an idle shard that lasts this long counts as having made progress
_STOP_SECONDS = 5
_FLUSH_SECONDS = 10  # after the grace period: 2 s for last replies, 3 s for traces, 2 s for logs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    router_flags: Mapping[str, object]
    shard_flags: Mapping[str, object]
    num_shard: int
    replicas: int
    max_restarts: int
    heartbeat_timeout: float
    graceful_termination_timeout: float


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


class Supervisor:
    """Runs one router and its shards until the router exits.

    A shard that fails before the server has first been ready stops everything. After that it is
    restarted, and a replica is given up only when one of its shards runs out of restarts.
    """

    def __init__(self, launch: Launch, sockets: scratch.HeldFolder) -> None:
        self._launch, self._sockets = launch, sockets
        self._shards = [
            _Shard(replica, rank, f"unix:{sockets.path}/{replica}-{rank}")
            for replica in range(launch.replicas)
            for rank in range(launch.num_shard)
        ]
        self._live_replicas = set(range(launch.replicas))
        self._has_served = self._signalled = self._stopping = False
        self._failure: str | None = None
        self._timers: list[asyncio.Task[None]] = []

    async def run(self) -> None:
        addresses = ",".join(shard.address for shard in self._shards)
        self._router = await Child.start(
            "router", {**self._launch.router_flags, "shards": addresses}
        )
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        async with asyncio.TaskGroup() as tasks:
            shard_tasks = [tasks.create_task(self._keep_running(shard)) for shard in self._shards]
            shard_tasks += [
                tasks.create_task(self._kill_if_unreachable(shard)) for shard in self._shards
            ]
            await self._follow_router()
            for task in shard_tasks:
                task.cancel()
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
            seconds = self._launch.graceful_termination_timeout + _FLUSH_SECONDS
            self._timers.append(asyncio.create_task(self._limit_drain(seconds)))
        else:
            self._stop("the server is stopping")
        self._signalled = True

    async def _limit_drain(self, seconds: float) -> None:
        await awake.sleep(seconds)
        self._kill_router(f"did not stop within {seconds:g} s of SIGTERM")

    def _stop(self, reason: str) -> None:
        if not self._stopping:
            self._stopping = True
            self._router.tell_to_stop(reason)
            loop = asyncio.get_running_loop()
            loop.call_later(_STOP_SECONDS, self._router.kill, "did not stop")

    def _give_up(self, reason: str) -> None:
        if not self._signalled:
            self._failure = self._failure or reason
        self._stop(reason)

    def _kill_router(self, cause: str) -> None:
        self._failure = self._failure or self._router.error or f"the router {cause}, and was killed"
        self._router.kill(cause)

    async def _follow_router(self) -> None:
        stall = stall_seconds(self._launch.heartbeat_timeout)
        silence = max(stall, _ROUTER_START_SILENCE_SECONDS)
        try:
            while message := await awake.wait_for(self._router.receive(), silence):
                if message["event"] == "started":
                    silence = stall
                self._on_router_message(message)
        except TimeoutError:
            self._kill_router(f"gave no sign of life for {silence:g} s")

    def _on_router_message(self, message: dict[str, Any]) -> None:
        if message["event"] == "ready":
            self._has_served = True
        elif message["event"] == "lost" and not self._has_served:
            self._give_up(message["reason"])
        for shard in self._shards:
            if shard.address in message.get("progressed", ()):
                shard.failures = 0
            if "unreachable" in message:
                shard.unreachable = shard.address in message["unreachable"]
            # If the shard is still loading, the process that hung has already been replaced.
            if shard.address in message.get("hung", ()) and shard.child and shard.loaded:
                shard.child.kill("hung")

    async def _keep_running(self, shard: _Shard) -> None:
        while shard.replica in self._live_replicas:
            started = time.monotonic()
            try:
                self._sockets.ensure()
                shard.child = child = await Child.start("shard", self._flags(shard))
            except OSError as error:
                cause, first_cause, healthy = f"could not be started: {error}", None, False
            else:
                await self._follow_shard(shard, child)
                lasted = time.monotonic() - started > _HEALTHY_SECONDS
                healthy = lasted and shard.loaded and not shard.killed_as_unreachable
                shard.loaded = shard.killed_as_unreachable = False
                cause, first_cause = await child.end(_STOP_SECONDS), child.error
            if not self._has_served:
                return self._give_up(first_cause or f"{shard} {cause}")
            shard.failures = 1 if healthy else shard.failures + 1
            if shard.failures > self._launch.max_restarts:
                restarts = self._launch.max_restarts
                return self._abandon(
                    shard.replica, f"{shard} {cause}, and --max-restarts ({restarts}) is used up"
                )
            delay = min(0.25 * (2 ** min(shard.failures - 1, 7) - 1), 30)
            if shard.replica in self._live_replicas:
                log.warning("%s %s; restarting it in %g s", shard, cause, delay)
                await asyncio.sleep(delay)

    def _flags(self, shard: _Shard) -> dict[str, object]:
        return {
            **self._launch.shard_flags,
            "listen": shard.address,
            "replica_name": shard.replica,
            "rank": shard.rank,
            "host_share": f"{self._shards.index(shard) + 1}/{len(self._shards)}",
        }

    async def _follow_shard(self, shard: _Shard, child: Child) -> None:
        """Kills a shard whose heartbeats stop. The router watches a shard only while it serves."""
        timeout = self._launch.heartbeat_timeout
        try:
            while message := await awake.wait_for(
                child.receive(), timeout if shard.loaded else max(timeout, _LOADING_SILENCE_SECONDS)
            ):
                shard.loaded |= message["event"] == "ready"
        except TimeoutError:
            child.kill("hung")

    async def _kill_if_unreachable(self, shard: _Shard) -> None:
        """A shard may be loaded and send heartbeats, and yet not answer on its socket."""
        seconds, misses = stall_seconds(self._launch.heartbeat_timeout), 0
        while True:
            await asyncio.sleep(seconds / awake.CHECKS)
            misses = misses + 1 if shard.loaded and shard.unreachable else 0
            if misses > awake.CHECKS and shard.child:
                shard.killed_as_unreachable = True
                shard.child.kill(f"did not answer the router for {seconds:g} s")

    def _abandon(self, replica: int, reason: str) -> None:
        self._live_replicas.discard(replica)
        if not self._live_replicas:
            return self._give_up(reason)
        log.error("%s; going on without that replica", reason)
        for shard in self._shards:
            if shard.replica == replica and shard.child:
                shard.child.kill("was stopped")


def supervise(launch: Launch) -> None:
    scratch.sweep()
    with contextlib.ExitStack() as stack:
        try:
            sockets = stack.enter_context(scratch.temporary_folder())
        except OSError as error:
            raise CommandError(scratch.explain(error)) from None
        stack.callback(scratch.sweep)  # a killed shard may leave adapter files behind
        asyncio.run(Supervisor(launch, sockets).run())
