"""How a router or a shard ends itself when it is stuck, with or without `serve` above it.

Compose restarts only a container that exits, so a failing health check would not be enough.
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
    """How long a router may be unresponsive. Longer than for a shard, as its end loses requests."""
    return max(3 * heartbeat_timeout, _MIN_SECONDS)


def watch_event_loop(parent: Parent | None, heartbeat_timeout: float) -> None:
    """Exits if the running loop stops taking turns. A busy loop still takes them."""
    loop, seconds = asyncio.get_running_loop(), stall_seconds(heartbeat_timeout)
    turned = threading.Event()
    turned.set()

    def has_turned() -> bool:
        if not turned.is_set():
            return False
        turned.clear()
        with contextlib.suppress(RuntimeError):  # a closed loop: the exit has the same deadline
            loop.call_soon_threadsafe(turned.set)
        return True

    cause = f"the router was stuck for {seconds:g} s"
    awake.watch(has_turned, seconds, lambda: _exit_stuck(parent, cause))


@contextlib.contextmanager
def watch_loading(parent: Parent | None, heartbeat_timeout: float) -> Iterator[None]:
    """Exits if the block only waits, as it does on a dead network disk. A slow disk is no stall."""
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
        parent.send_error(cause)
    else:
        log.critical("%s", cause)
    os._exit(1)
