"""What the router tells a replica's shards, and which shards it takes."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from shardline_proto import shard_pb2 as pb
from shardline_proto.link import CLAIMED_HEADER, PROTOCOL_VERSION, Address
from shardline_router.replicas import session as session_module
from shardline_router.replicas.handshake import refusal_reason
from shardline_router.replicas.session import ReplicaLost, ReplicaSession, ReplicaTaken


class StubShard:
    """It is its own `Run` call, and answers the Allocate after `seconds`.

    Its progress grows for the first `busy_seconds`.
    """

    def __init__(self, seconds=0, busy_seconds=0, **info):
        self.address, self.info = Address("127.0.0.1", 1), pb.ShardInfo(**info)
        self._seconds, self._busy_until = seconds, time.monotonic() + busy_seconds

    async def refresh(self, *_):
        self.info.progress += time.monotonic() < self._busy_until
        return self.info

    def run(self):
        return self

    async def write(self, command):
        self.allocate = command.allocate

    async def initial_metadata(self):
        return {CLAIMED_HEADER: "1"}

    async def read(self):
        await asyncio.sleep(self._seconds)
        return pb.StepResult()


def opened(*shards, reduce_dtype="auto"):
    session = ReplicaSession(list(shards))
    asyncio.run(session.open(pb.Allocate(reduce_dtype=reduce_dtype)))
    return session


def test_every_shard_gets_the_kernel_choices_of_rank_0():
    shards = [StubShard(kernel_choices={"shape": name}) for name in ("first", "second")]
    opened(*shards)
    assert [dict(shard.allocate.kernel_choices) for shard in shards] == [{"shape": "first"}] * 2


@pytest.mark.parametrize(
    ("gpus", "collective", "fallbacks"),
    [
        ("a", "nccl", []),
        ("ab", "nccl", []),
        ("aa", "gloo", ["graphs"]),
        ("aba", "gloo", ["graphs"]),
    ],
)
def test_shards_that_share_a_gpu_use_gloo_and_no_graphs(gpus, collective, fallbacks):
    shards = [StubShard(gpu=True, gpu_id=id, kernels="cuda", shared_memory="host") for id in gpus]
    assert opened(*shards).collective == collective
    for allocate in (shard.allocate for shard in shards):
        assert allocate.nccl == (collective == "nccl") and not allocate.shared_memory
        assert allocate.fallbacks == fallbacks


@pytest.mark.parametrize(
    ("kernels", "flag", "expected"),
    [
        ("cuda/sm_90", "auto", "bfloat16"),
        ("cuda/sm_90", "float32", "float32"),
        ("cpu/avx2", "auto", "float32"),
        ("cpu/avx2", "float16", "float16"),
        ("reference", "auto", "float32"),
    ],
)
def test_the_all_reduce_is_16_bit_by_default_only_on_cuda(kernels, flag, expected):
    opened(shard := StubShard(kernels=kernels, dtype="bfloat16"), reduce_dtype=flag)
    assert shard.allocate.reduce_dtype == expected


def test_a_router_that_does_not_get_rank_0_claims_no_other_rank():
    class Refusing(StubShard):
        async def initial_metadata(self):
            return {}

        async def read(self):
            raise ReplicaTaken("it serves another router")

    with pytest.raises(ReplicaTaken):
        opened(Refusing(), rank_1 := StubShard())
    assert not hasattr(rank_1, "allocate")


def test_the_join_limit_counts_only_time_without_progress(monkeypatch):
    monkeypatch.setattr(session_module, "_JOIN_SECONDS", 0.2)
    opened(StubShard(seconds=0.6, busy_seconds=60), StubShard(seconds=0.6))
    with pytest.raises(ReplicaLost, match="did not find each other"):
        opened(StubShard(seconds=60), StubShard())
    with pytest.raises(ReplicaLost, match=r"made no progress for 0\.2 s"):
        opened(StubShard(seconds=60, busy_seconds=0.6), StubShard())


def test_deterministic_refuses_a_replica_that_would_round_differently():
    def reason(**changes):
        fields = {"protocol_version": PROTOCOL_VERSION, "kernels": "cuda/sm_90", "proportions": [1]}
        limits = SimpleNamespace(misfit=lambda *_: None)
        first = SimpleNamespace(info=pb.ShardInfo(**fields), limits=limits, adapter_bytes=0)
        return refusal_reason(pb.ShardInfo(**fields | changes), SimpleNamespace(digest=""), first)

    assert reason(deterministic=True) is None and reason(kernels="cuda/sm_80") is None
    assert "--deterministic" in reason(deterministic=True, kernels="cuda/sm_80")
    assert "--deterministic" in reason(deterministic=True, proportions=[1, 1])
