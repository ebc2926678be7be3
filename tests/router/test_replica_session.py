"""What the router tells a replica's shards, and which shards it takes."""

import asyncio
from types import SimpleNamespace

from shardline_proto import shard_pb2 as pb
from shardline_proto.link import PROTOCOL_VERSION, Address
from shardline_router.replicas.handshake import refusal_reason
from shardline_router.replicas.session import ReplicaSession


class StubShard:
    """It is its own `Run` call, and answers the Allocate after `seconds`."""

    def __init__(self, seconds=0, **info):
        self.address, self.info = Address("127.0.0.1", 1), pb.ShardInfo(**info)
        self._seconds = seconds

    def run(self):
        return self

    async def write(self, command):
        self.allocate = command.allocate

    async def read(self):
        await asyncio.sleep(self._seconds)
        return pb.StepResult()


def opened(*shards):
    session = ReplicaSession(list(shards))
    asyncio.run(session.open(pb.Allocate()))
    return session


def test_every_shard_gets_the_kernel_choices_of_rank_0():
    shards = [StubShard(kernel_choices={"shape": name}) for name in ("first", "second")]
    opened(*shards)
    assert [dict(shard.allocate.kernel_choices) for shard in shards] == [{"shape": "first"}] * 2


def test_deterministic_refuses_a_replica_that_would_round_differently():
    def reason(**changes):
        fields = {"protocol_version": PROTOCOL_VERSION, "kernels": "cuda/sm_90", "proportions": [1]}
        limits = SimpleNamespace(misfit=lambda *_: None)
        first = SimpleNamespace(info=pb.ShardInfo(**fields), limits=limits, adapter_bytes=0)
        return refusal_reason(pb.ShardInfo(**fields | changes), SimpleNamespace(digest=""), first)

    assert reason(deterministic=True) is None and reason(kernels="cuda/sm_80") is None
    assert "--deterministic" in reason(deterministic=True, kernels="cuda/sm_80")
    assert "--deterministic" in reason(deterministic=True, proportions=[1, 1])
