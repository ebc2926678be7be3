"""When a call is tried again, and what a stream then asks for. Both clients share it: no I/O."""

import contextlib
import random
import time
from collections.abc import Iterator
from typing import Any

import grpc

from shardline._client.errors import ShardlineError, rpc_errors
from shardline._client.replies import split
from shardline._client.routers import Connection, Routers
from shardline_proto import generation_pb2 as pb

_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.05, 1.0


class Progress:
    """What has arrived of one stream."""

    def __init__(self, request: pb.GenerateRequest) -> None:
        self._request, self.model = request, request.model
        self._received: dict[int, pb.Received] = {}  # by choice
        self.num_messages = 0
        self.is_resumable = True  # An older server's streams are not.
        self.is_complete = False

    def open(self, stub: Any, **settings: Any) -> Any:
        """Starts the call that sends the rest."""
        if not self.num_messages:
            return stub.GenerateStream(self._request, **settings)
        resume = pb.ResumeRequest(request=self._request, received=self._received.values())
        return stub.ResumeStream(resume, **settings)

    def record(self, coalesced: pb.GenerateStreamResponse) -> list[pb.GenerateStreamResponse]:
        """Notes a message of the server's, and returns the messages that it holds."""
        messages = split(coalesced)
        self.num_messages += len(messages)
        for message in messages:
            if (received := self._received.get(message.choice)) is None:
                self.is_resumable &= message.HasField("received")
                received = self._received[message.choice] = pb.Received()
                received.CopyFrom(message.received)
            if message.HasField("token"):
                received.token_ids.append(message.token.id)
        self.is_complete = messages[-1].HasField("total_usage")
        return messages


class Attempts:
    """One call's attempts. Make each inside `next`, and wait for `pause` seconds before another.

    An *outage* lasts from a failure until a message arrives. It is gone through in rounds, which
    try each router once. A call that can expect a router to come back waits for one: its last round
    is the first to begin after `retry_seconds`. Any other call gets one round.
    """

    def __init__(
        self,
        routers: Routers,
        retry_seconds: float,
        timeout: float | None,
        model: str,
        progress: Progress | None = None,
    ) -> None:
        self._routers, self._retry_seconds, self._progress = routers, retry_seconds, progress
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._model = model
        self._outage: _Outage | None = None
        self.pause = 0.0

    @property
    def seconds_left(self) -> float | None:
        return None if self._deadline is None else max(0.0, self._deadline - time.monotonic())

    @contextlib.contextmanager
    def next(self) -> Iterator[Any]:
        """Yields a stub. If the call in the block fails, this raises unless it is to be retried."""
        routers, outage = self._routers, self._outage
        if outage and routers.is_closed:
            raise ShardlineError(grpc.StatusCode.CANCELLED, "the client was closed")
        if outage and self.seconds_left == 0:
            message = f"no router could take the call in time; the last fault: {outage.error}"
            raise ShardlineError(grpc.StatusCode.DEADLINE_EXCEEDED, message)
        connection = routers.acquire(outage.tried | outage.refused if outage else (), self._model)
        num_messages = self._num_messages
        try:
            with rpc_errors():
                yield connection.stub
            routers.have_answered = True
        except ShardlineError as error:
            if self._num_messages > num_messages:
                self._outage = None
            self._plan_retry(connection, error)
        finally:
            routers.release(connection)

    @property
    def _num_messages(self) -> int:
        return self._progress.num_messages if self._progress else 0

    def _plan_retry(self, connection: Connection, error: ShardlineError) -> None:
        """Sets `pause`, or raises the error that ends the call."""
        routers, progress, has_begun = self._routers, self._progress, self._num_messages > 0
        self.pause = 0.0
        if progress and progress.is_complete:  # Only the status was lost.
            return
        is_from_router = error.reason is not None
        routers.have_answered |= is_from_router or has_begun
        is_down, is_full = _is_down(error, has_begun), error.reason == "OVERLOADED"
        if not self._retry_seconds or (progress and not progress.is_resumable):
            raise error
        if error.code is grpc.StatusCode.DEADLINE_EXCEEDED or error.reason == "FAILED":
            raise error
        # A router may lack what a stream began with, such as its weights, while another has it.
        is_resuming = has_begun and self._outage is not None
        if not (is_down or is_resuming or (is_full and len(routers) > 1 and not has_begun)):
            raise error

        routers.avoid(connection, self._model if is_from_router else None)
        if is_down and is_from_router:
            routers.replace(connection)
        if self._outage is None:
            # A lone router that has died may be restarted, but one that refuses means it.
            waits = len(routers) > 1 or (has_begun and not is_from_router)
            self._outage = _Outage(error, time.monotonic() + self._retry_seconds, waits)
            if len(routers) == 1:  # It gets a second attempt, which has a new connection.
                return
        outage = self._outage
        (outage.tried if is_down or is_full else outage.refused).add(connection.router)
        if outage.waits:
            outage.note(error, is_down)
        if len(outage.tried | outage.refused) == len(routers):
            self._plan_round(outage, has_begun)

    def _plan_round(self, outage: "_Outage", has_begun: bool) -> None:
        # Whether to wait for room is the caller's decision, unless its stream would be lost.
        is_full = outage.error.reason == "OVERLOADED" and not has_begun
        may_come_back = outage.tried and self._routers.have_answered
        if outage.is_last_round or is_full or not may_come_back:
            raise outage.error
        outage.tried.clear()
        outage.backoff = min(2 * outage.backoff or _FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS)
        self.pause = random.uniform(outage.backoff / 2, outage.backoff)
        outage.is_last_round = time.monotonic() + self.pause >= outage.deadline
        if (left := self.seconds_left) is not None:
            self.pause = min(self.pause, left)


def _is_down(error: ShardlineError, has_begun: bool) -> bool:
    if error.code is grpc.StatusCode.UNAVAILABLE:
        return True
    if error.reason or error.request_id:  # The router itself has ended the call.
        return False
    # gRPC cancels the calls that reach a server while it shuts down. A stream gets the other two
    # when a proxy loses its router, or a socket is reset.
    resets = (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN) if has_begun else ()
    return error.code in (grpc.StatusCode.CANCELLED, *resets)


class _Outage:
    def __init__(self, error: ShardlineError, deadline: float, waits: bool) -> None:
        self.error = error  # the one to raise if it does not end
        self.deadline, self.waits, self.is_last_round = deadline, waits, not waits
        self.tried: set[int] = set()  # the routers that were down or full in this round
        self.refused: set[int] = set()  # those that will never take this call
        self.backoff = 0.0

    def note(self, error: ShardlineError, is_down: bool) -> None:
        """Keeps the error that tells most: a refusal, or else a router's own words."""
        if not is_down or (error.reason and self.error.reason in (None, "UNAVAILABLE")):
            self.error = error
