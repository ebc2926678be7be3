"""Passes step results to the thread that sends them. Those of a burst share one message."""

import time
from functools import partial
from queue import SimpleQueue

from shardline_proto import shard_pb2 as pb
from shardline_shard.runner.base import AwaitResult

_MAX_HELD_SECONDS = 0.05


class Outbox:
    """Holds results back while two more steps are queued. So the router wakes once for a burst,
    and has the time of one step to send the next. With two steps in flight, nothing is held."""

    def __init__(self, replies: "SimpleQueue[AwaitResult | str]") -> None:
        self._replies = replies
        self._held: list[pb.StepResult] = []
        self._held_since = 0.0
        self._last_result_time = 0

    def put_finished(self, result: pb.StepResult, num_queued_steps: int) -> None:
        """For a step that has ended, and has its `seconds`."""
        now = time.monotonic()
        if not self._held:
            self._held_since = now
        self._held.append(result)
        # The router sized the burst by earlier steps, which may have been quicker.
        if num_queued_steps < 2 or now + result.seconds - self._held_since > _MAX_HELD_SECONDS:
            self._replies.put(partial(_joined, self._held))
            self._held = []

    def put_running(self, wait: AwaitResult, start: int) -> None:
        """For a step that a GPU is still running. It was queued at `start`, in nanoseconds."""
        self._replies.put(partial(self._timed, wait, start))

    def _timed(self, wait: AwaitResult, start: int) -> pb.StepResult:
        result = wait()
        # A step is queued while the last one still runs.
        start, self._last_result_time = max(start, self._last_result_time), time.time_ns()
        result.seconds = (self._last_result_time - start) / 1e9
        return result


def _joined(results: list[pb.StepResult]) -> pb.StepResult:
    first, *following = results
    first.following.extend(following)
    return first
