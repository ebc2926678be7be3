"""This router's `Attend` call to one shard."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import grpc

from shardline_proto import shard_pb2 as pb
from shardline_router.replicas.shard import Shard


class Attendance:
    """While it is open, the shard lists this router, and `roster` is up to date.

    It takes over the connection `shard`, and keeps its `info.router` up to date too.
    """

    def __init__(self, shard: Shard, state: pb.RouterState, on_change: Callable[[], None]) -> None:
        self.shard, self._state, self._on_change = shard, state, on_change
        self.roster: pb.Roster | None = None  # None before the first, and once the call has ended
        self.since, self.has_seen_holder = time.monotonic(), False
        self.answered = asyncio.Event()  # with a roster, or with an error
        self._has_news = asyncio.Event()
        self._task = asyncio.create_task(self._read())

    @property
    def has_ended(self) -> bool:
        return self._task.done()

    def publish(self, state: pb.RouterState) -> None:
        self._state = state
        self._has_news.set()

    async def close(self) -> None:
        self._task.cancel()
        await self.shard.close()

    async def _read(self) -> None:
        call = self.shard.attend()
        writer = asyncio.create_task(self._write(call))
        try:
            with contextlib.suppress(grpc.aio.AioRpcError):
                async for roster in call:
                    self.roster, self.shard.info.router = roster, roster.holder
                    self.has_seen_holder |= bool(roster.holder)
                    self.answered.set()
                    self._on_change()
            if self.roster is not None:  # A call that fails at once must not be retried at once.
                self._on_change()
        finally:
            self.roster = None
            self.answered.set()
            writer.cancel()

    async def _write(self, call: "grpc.aio.StreamStreamCall[pb.RouterState, pb.Roster]") -> None:
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                self._has_news.clear()
                await call.write(self._state)
                await self._has_news.wait()
