"""Restarts the router when it dies or hangs, up to --max-restarts times in a row.

Every wait here has a deadline, and none of them runs out while `serve` itself is suspended.
"""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from shardline._launcher.child import HEALTHY_SECONDS, STOP_SECONDS, Child, restart_delay
from shardline._launcher.watchdogs import stall_seconds
from shardline_router.runtime import awake

# How long a starting router may go without a heartbeat. Reading a tokenizer holds the GIL.
_START_SILENCE_SECONDS = 120.0

log = logging.getLogger(__name__)


class RouterProcess:
    """A router is restarted only once the server has been ready, and not if it has given up by
    itself: a new one would accept what it refused, such as other weights."""

    def __init__(
        self, flags: Mapping[str, object], heartbeat_timeout: float, max_restarts: int
    ) -> None:
        self._flags, self._max_restarts = dict(flags), max_restarts
        self._stall_seconds = stall_seconds(heartbeat_timeout)
        self._child: Child | None = None
        self._ending = asyncio.Event()  # once it is set, no router starts
        self._failures = 0  # since a router last finished a step
        self._has_started = self._has_given_up = False  # of the current process
        self.has_served = False

    async def run(
        self,
        on_message: Callable[[dict[str, Any]], None],
        before_restart: Callable[[], Awaitable[None]],
    ) -> str | None:
        """Returns once there will be no more routers: with why, unless it was asked to stop."""
        while not self._ending.is_set():
            started = time.monotonic()
            try:
                self._child = child = await Child.start("router", self._flags)
            except OSError as error:
                cause, first_cause = f"could not be started: {error}", None
            else:
                await self._follow(child, on_message)
                cause, first_cause = await child.end(STOP_SECONDS), child.error
                self._child = None
                if child.succeeded or (self._ending.is_set() and not first_cause):
                    return None
            if self._has_given_up or self._ending.is_set() or not self.has_served:
                return first_cause or f"the router {cause}"
            is_healthy = self._has_started and time.monotonic() - started > HEALTHY_SECONDS
            self._failures = 1 if is_healthy else self._failures + 1
            if self._failures > self._max_restarts:
                return f"the router {cause}, and --max-restarts ({self._max_restarts}) is used up"
            delay = restart_delay(self._failures)
            log.warning("the router %s; restarting it in %g s", cause, delay)
            await before_restart()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ending.wait(), delay)
        return None

    def send(self, event: str, **details: Any) -> None:
        if self._child:
            self._child.send(event, **details)

    def drain(self) -> None:
        self._ending.set()
        if self._child:
            self._child.signal(signal.SIGTERM)

    def stop(self, reason: str) -> None:
        self._ending.set()
        self.send("stop", reason=reason)
        asyncio.get_running_loop().call_later(STOP_SECONDS, self.kill, "did not stop")

    def kill(self, cause: str) -> None:
        if self._child:
            self._child.kill(cause)

    async def _follow(self, child: Child, on_message: Callable[[dict[str, Any]], None]) -> None:
        self._has_started = False
        if self._ending.is_set():  # a signal came while the process was being made
            return child.kill("was stopped")
        silence = max(self._stall_seconds, _START_SILENCE_SECONDS)
        try:
            while message := await awake.wait_for(child.receive(), silence):
                event = message["event"]
                if event == "started":
                    self._has_started, silence = True, self._stall_seconds
                    self._flags |= message["flags"]
                elif event == "serving":
                    self.has_served = True
                elif event == "progress":
                    self._failures = 0
                elif event == "error":
                    self._has_given_up = self._has_started and not message["is_stuck"]
                on_message(message)
        except TimeoutError:
            child.kill(f"gave no sign of life for {silence:g} s")
