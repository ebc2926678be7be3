"""Watchdogs that make a stuck router or shard exit, whether or not `serve` started it.

Docker Compose restarts only a container that exits, so a failing health check would not be enough.
"""

import asyncio
import contextlib
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import NoReturn

from shardline._launcher.parent import Parent
from shardline_router.runtime import awake

_MIN_SECONDS = 10.0
# Between two checks, a loading process that uses less processor time than this is only waiting.
_IDLE_CPU_SECONDS = 0.05

log = logging.getLogger(__name__)


def stall_seconds(heartbeat_timeout: float) -> float:
    """How long a router may hang. It gets longer than a shard, as killing it loses requests."""
    return max(3 * heartbeat_timeout, _MIN_SECONDS)


def watch_event_loop(parent: Parent | None, heartbeat_timeout: float) -> None:
    """Exits if the running event loop stops running callbacks. A busy loop still runs them."""
    loop, seconds = asyncio.get_running_loop(), stall_seconds(heartbeat_timeout)
    ticked = threading.Event()
    ticked.set()

    def has_ticked() -> bool:
        if not ticked.is_set():
            return False
        ticked.clear()
        with contextlib.suppress(RuntimeError):  # once the loop closes, the deadline bounds exit
            loop.call_soon_threadsafe(ticked.set)
        return True

    cause = f"the router was stuck for {seconds:g} s"
    awake.watch(has_ticked, seconds, lambda: _exit_stuck(parent, cause))


@contextlib.contextmanager
def watch_loading(parent: Parent | None, heartbeat_timeout: float) -> Iterator[None]:
    """Exits if the `with` body stops using CPU, as on a dead network disk but not a slow one."""
    seconds, cpu_seconds = max(30 * heartbeat_timeout, _MIN_SECONDS), time.process_time()

    def has_worked() -> bool:
        nonlocal cpu_seconds
        before, cpu_seconds = cpu_seconds, time.process_time()
        return cpu_seconds - before > _IDLE_CPU_SECONDS

    cause = f"loading made no progress for {seconds:g} s"
    stop_watching = awake.watch(has_worked, seconds, lambda: _exit_stuck(parent, cause))
    try:
        yield
    finally:
        stop_watching()


def _exit_stuck(parent: Parent | None, cause: str) -> NoReturn:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    (place,) = traceback.extract_stack(frame, limit=1)
    exit_now(parent, f"{cause}, in {place.name} ({place.filename}:{place.lineno})")


def exit_now(parent: Parent | None, cause: str) -> NoReturn:
    """Names the cause and exits. An ordinary exit would wait for threads that may never end."""
    if parent:
        parent.send_error(cause, is_stuck=True)
    else:
        log.critical("%s", cause)
    os._exit(1)
