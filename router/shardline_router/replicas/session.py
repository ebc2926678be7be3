"""The step streams to one replica's shards."""

import asyncio
import secrets
from collections.abc import Awaitable
from typing import NoReturn, TypeVar

import grpc

from shardline_proto import shard_pb2 as pb
from shardline_proto.link import CLAIMED_HEADER
from shardline_router.replicas.shard import Shard
from shardline_router.runtime import awake

T = TypeVar("T")

_JOIN_SECONDS = 90


class ReplicaLost(Exception):
    """The replica cannot go on. `hung` lists the shards that must be killed to be restarted."""

    def __init__(self, reason: str, hung: list[Shard] | None = None) -> None:
        super().__init__(reason)
        self.hung = hung or []


class ReplicaTaken(ReplicaLost):
    """Not a fault: another router claimed one of the shards first."""


class ReplicaSession:
    """One `Run` call to each shard, in rank order.

    The shards' caches and their links to each other last from `open` to `close`. Every failure of
    a shard or of its connection is raised as ReplicaLost, and then the session is of no more use.
    """

    def __init__(self, shards: list[Shard]) -> None:
        self.shards = shards
        self.collective = _collective([shard.info for shard in shards])
        self.fallbacks = {name for shard in shards for name in shard.info.fallbacks}
        self._on_cuda = all(shard.info.kernels.startswith("cuda") for shard in shards)
        if self._on_cuda and self.shares_a_gpu:
            self.fallbacks.add("graphs")  # a CUDA graph cannot capture gloo
        self._calls = [shard.run() for shard in shards]
        self._write_lock = asyncio.Lock()  # gRPC allows one write at a time on a call

    @property
    def shares_a_gpu(self) -> bool:
        return self.shards[0].info.gpu and self.collective == "gloo"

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
            replica_kernels=[shard.info.kernels for shard in self.shards],
        )
        allocate.MergeFrom(settings)
        if allocate.reduce_dtype == "auto":
            allocate.reduce_dtype = self.shards[0].info.dtype if self._on_cuda else "float32"
        try:
            async with asyncio.TaskGroup() as tasks:
                limit = tasks.create_task(self._limit_join(allocate))
                await self._claim(pb.Command(allocate=allocate))
                await asyncio.wait(
                    [tasks.create_task(self.read(rank)) for rank in range(len(self.shards))]
                )
                limit.cancel()
        except* ReplicaLost as losses:
            raise losses.exceptions[0] from None

    async def _claim(self, allocate: pb.Command) -> None:
        """Rank 0 is the lock, so that two routers cannot each get half of a replica."""
        await self._write(0, allocate)
        if len(self.shards) > 1:
            headers = await self._calls[0].initial_metadata()
            if not headers.get(CLAIMED_HEADER):
                await self.read(0)  # raises the reason
        for rank in range(1, len(self.shards)):
            await self._write(rank, allocate)

    async def _limit_join(self, allocate: pb.Allocate) -> NoReturn:
        """Capturing CUDA graphs may take any time, as long as the shards' progress grows."""
        first = last_seen = [shard.info.progress for shard in self.shards]
        num_stalls = 0
        while num_stalls < awake.CHECKS:
            await asyncio.sleep(_JOIN_SECONDS / awake.CHECKS)
            seen = [info.progress for info in await self.refresh(_JOIN_SECONDS)]
            last_seen, num_stalls = seen, num_stalls + 1 if seen == last_seen else 0
        if last_seen != first or len(self.shards) == 1:
            raise ReplicaLost(f"its shards made no progress for {_JOIN_SECONDS:g} s while starting")
        raise ReplicaLost(
            f"its shards did not find each other at {', '.join(allocate.hosts)}; check "
            "--collective-host"
        )

    def close(self) -> None:
        for call in self._calls:
            call.cancel()

    async def write(self, command: pb.Command, only_rank_0: bool = False) -> None:
        async with self._write_lock:
            for rank in range(1 if only_rank_0 else len(self.shards)):
                await self._write(rank, command)

    async def _write(self, rank: int, command: pb.Command) -> None:
        shard, call = self.shards[rank], self._calls[rank]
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


def _collective(infos: list[pb.ShardInfo]) -> str:
    if infos[0].gpu:
        # NCCL refuses two ranks on one GPU.
        return "nccl" if len({info.gpu_id for info in infos}) == len(infos) else "gloo"
    hosts = {info.shared_memory for info in infos}
    return "shared memory" if len(hosts) == 1 and hosts != {""} else "gloo"


async def _or_lost(shard: Shard, call: Awaitable[T]) -> T:
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        kind = ReplicaTaken if error.code() == grpc.StatusCode.FAILED_PRECONDITION else ReplicaLost
        raise kind(f"shard {shard.address}: {error.details()}") from None
