"""Tells the routers that attend this shard about each other. They decide; the shard only relays."""

import contextlib
import threading
from collections.abc import Iterator

import grpc

from shardline_proto import shard_pb2 as pb
from shardline_proto.link import MAX_ROUTERS


class Roster:
    """A router is listed for exactly as long as its `Attend` call is open."""

    def __init__(self) -> None:
        self._holder = ""
        self._states: dict[object, pb.RouterState] = {}  # by call
        self._version = 0
        self._changed = threading.Condition()

    def set_holder(self, router: str) -> None:
        with self._changing():
            self._holder = router

    def attend(
        self, states: Iterator[pb.RouterState], context: grpc.ServicerContext
    ) -> Iterator[pb.Roster]:
        """A router that reads slowly skips to the latest roster."""
        if (first := next(states, None)) is None:
            return
        call = object()
        with self._changed:
            if len(self._states) >= MAX_ROUTERS:
                reason = f"{MAX_ROUTERS} routers share it already"
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
            with self._changing():
                self._states[call] = first
        threading.Thread(target=self._follow, args=(call, states), daemon=True).start()
        sent = 0
        while True:
            with self._changed:
                while sent == self._version:
                    self._changed.wait()
                if call not in self._states:
                    return
                sent = self._version
                roster = pb.Roster(holder=self._holder, routers=self._states.values())
            yield roster

    def _follow(self, call: object, states: Iterator[pb.RouterState]) -> None:
        with contextlib.suppress(grpc.RpcError):
            for state in states:
                with self._changing():
                    self._states[call] = state
        with self._changing():
            del self._states[call]

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._changed:
            yield
            self._version += 1
            self._changed.notify_all()
