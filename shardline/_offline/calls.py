"""Runs any number of gRPC calls, with as many open at once as the server takes."""

import queue
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any

import grpc

from shardline._client.errors import ShardlineError, rpc_errors

_PAUSE_SECONDS = 0.2
_MAX_OUTAGE_SECONDS = 600  # One of several models can fail for good while its server runs on.


@dataclass(frozen=True)
class Call:
    index: int  # of its first input
    request: Any
    weight: int = 1  # what it counts as in --max-concurrent-requests
    parts: "tuple[Call, ...]" = ()  # If it fails, these run instead, to find the input at fault.


def run(
    start: Callable[[Any], Any], calls: Iterable[Call], capacity: int, check: Callable[[], None]
) -> Generator[tuple[Call, Any], None, None]:
    """Yields each call as it ends, with its reply or its ShardlineError.

    `start` sends a request, and returns a future. A call that meets a full or restarting server is
    sent again, unless `check` raises. Closing the generator cancels the open calls.
    """
    waiting, running = deque(calls), dict[Any, Call]()
    ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
    load, paused_until, down_since = 0, 0.0, None
    try:
        while waiting or running:
            while (
                waiting
                and time.monotonic() >= paused_until
                and (not running or load + waiting[0].weight <= capacity)
            ):
                call = waiting.popleft()
                running[future := start(call.request)] = call
                future.add_done_callback(ended.put)
                load += call.weight
            try:
                future = ended.get(timeout=_PAUSE_SECONDS)
            except queue.Empty:
                continue
            call, outcome = running.pop(future), _outcome(future)
            load -= call.weight
            error = outcome if isinstance(outcome, ShardlineError) else None
            if error and error.code is grpc.StatusCode.UNAVAILABLE:
                check()
                down_since = down_since or time.monotonic()
                if time.monotonic() > down_since + _MAX_OUTAGE_SECONDS:
                    raise error
            else:
                down_since = None
            if down_since or (error and error.reason == "OVERLOADED"):
                waiting.appendleft(call)
                paused_until = time.monotonic() + _PAUSE_SECONDS
            elif error and call.parts:
                waiting.extendleft(reversed(call.parts))
            else:
                yield call, outcome
    finally:
        for future in running:
            future.cancel()


def _outcome(future: Any) -> Any:
    try:
        with rpc_errors():
            return future.result()
    except ShardlineError as error:
        return error
