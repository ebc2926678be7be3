"""The step streams to one replica's shards."""

import asyncio
import secrets
from collections.abc import Awaitable
from typing import TypeVar

import grpc

from shardline_proto import shard_pb2 as pb
from shardline_router.replicas.shard import Shard
from shardline_router.runtime import awake

T = TypeVar("T")

_JOIN_SECONDS = 90


class ReplicaLost(Exception):
    """The replica cannot go on. `hung` lists the shards that must be killed to be restarted."""

    def __init__(self, reason: str, hung: list[Shard] | None = None) -> None:
        super().__init__(reason)
        self.hung = hung or []


class ReplicaSession:
    """One `Run` call to each shard, in rank order.

    The shards' caches and their links to each other last from `open` to `close`. Every failure of
    a shard or of its connection is raised as ReplicaLost, and then the session is of no more use.
    """

    def __init__(self, shards: list[Shard]) -> None:
        self.shards = shards
        hosts = {shard.info.shared_memory for shard in shards}
        on_one_host = len(hosts) == 1 and hosts != {""}
        cpu_collective = "shared memory" if on_one_host else "gloo"
        self.collective = "nccl" if shards[0].info.gpu else cpu_collective
        self.fallbacks = {name for shard in shards for name in shard.info.fallbacks}
        self._calls = [shard.run() for shard in shards]
        self._write_lock = asyncio.Lock()  # gRPC allows one write at a time on a call

    async def open(self, settings: pb.Allocate) -> None:
        """Returns once the shards have allocated their caches and found each other."""
        allocate = pb.Allocate(
            session=secrets.token_hex(16),
            fallbacks=self.fallbacks,
            kernel_choices=self.shards[0].info.kernel_choices,
            nccl=self.collective == "nccl",
            shared_memory=self.collective == "shared memory",
            hosts=[shard.info.collective_host or shard.address.host for shard in self.shards],
            port=self.shards[0].info.collective_port,
        )
        allocate.MergeFrom(settings)
        try:
            async with asyncio.timeout(_JOIN_SECONDS), asyncio.TaskGroup() as tasks:
                await self.write(pb.Command(allocate=allocate))
                for rank in range(len(self.shards)):
                    tasks.create_task(self.read(rank))
        except* TimeoutError:
            raise ReplicaLost(
                f"its shards did not find each other at {', '.join(allocate.hosts)}; check "
                "--collective-host"
            ) from None
        except* ReplicaLost as losses:
            raise losses.exceptions[0] from None

    def close(self) -> None:
        for call in self._calls:
            call.cancel()

    async def write(self, command: pb.Command, only_rank_0: bool = False) -> None:
        shards = self.shards[:1] if only_rank_0 else self.shards
        async with self._write_lock:
            for shard, call in zip(shards, self._calls, strict=False):
                try:
                    await _or_lost(shard, call.write(command))
                except asyncio.InvalidStateError:
                    raise ReplicaLost(f"shard {shard.address}: {await call.details()}") from None

    async def read(self, rank: int) -> pb.StepResult:
        result = await _or_lost(self.shards[rank], self._calls[rank].read())
        if not isinstance(result, pb.StepResult):
            raise ReplicaLost(f"shard {self.shards[rank].address} ended its call")
        return result

    async def refresh(self, timeout: float, measure_memory: bool = False) -> list[pb.ShardInfo]:
        """Asks every shard for its info. One that does not answer in time counts as hung."""

        async def ask(shard: Shard) -> pb.ShardInfo:
            answer = _or_lost(shard, shard.refresh(None, measure_memory))
            try:
                return await awake.wait_for(answer, timeout)
            except TimeoutError:
                reason = f"shard {shard.address} did not answer for {timeout:g} s"
                raise ReplicaLost(reason, [shard]) from None

        return await asyncio.gather(*map(ask, self.shards))


async def _or_lost(shard: Shard, call: Awaitable[T]) -> T:
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        raise ReplicaLost(f"shard {shard.address}: {error.details()}") from None
