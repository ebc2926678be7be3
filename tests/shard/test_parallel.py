"""Partitioning, and the shared-memory and gloo groups with one thread for each rank."""

import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardline_proto import shard_pb2 as pb
from shardline_shard.distributed.rendezvous import Rendezvous
from shardline_shard.layers.partition import cut
from shardline_shard.ops.cpu._kernels import GroupAborted


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=12), st.integers(0, 60_000))
def test_cuts_cover_everything_once_and_leave_no_shard_empty(proportions, extra):
    parts = cut(len(proportions) + extra, tuple(proportions))
    assert len(parts) == len(proportions) and all(parts)
    assert [p.start for p in parts] + [len(proportions) + extra] == [0] + [p.stop for p in parts]


def test_cuts_follow_the_proportions():
    assert [len(part) for part in cut(2560, (3, 1))] == [1920, 640]
    assert sorted(len(part) for part in cut(9, (1, 1))) == [4, 5]


@pytest.fixture(params=["shared memory", "gloo"])
def join_groups(request, tmp_path):
    def join(dtype="float32"):
        rendezvous = [Rendezvous(rank, 3, "127.0.0.1", tmp_path) for rank in range(3)]
        allocate = pb.Allocate(
            session=secrets.token_hex(4),
            reduce_dtype=dtype,
            shared_memory=request.param == "shared memory",
            hosts=["127.0.0.1"] * 3,
            port=rendezvous[0].port,
        )
        groups = [of_rank.group(allocate, torch.device("cpu")) for of_rank in rendezvous]
        on_every_rank(groups, lambda group: group.join())
        assert not list(tmp_path.iterdir())
        return groups

    return join


def on_every_rank(groups, call):
    with ThreadPoolExecutor(len(groups)) as threads:
        return list(threads.map(call, groups))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_all_reduce_sums_in_rank_order(join_groups, dtype):
    parts = torch.randn(3, 7, 30_001)
    a, b, c = parts.to(getattr(torch, dtype)).float().clone()
    on_every_rank(join_groups(dtype), lambda group: group.all_reduce(parts[group.rank]))
    assert all(torch.equal(part, a + b + c) for part in parts)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_16_bit_terms_are_summed_in_float32_and_rounded_once(join_groups, dtype):
    parts = torch.randn(3, 7, 1001).half()
    a, b, c = parts.float()
    on_every_rank(join_groups(dtype), lambda group: group.all_reduce(parts[group.rank]))
    assert all(torch.equal(part, (a + b + c).half()) for part in parts)


def test_gather_and_broadcast(join_groups):
    groups, widths = join_groups(), [70_000, 3, 140_001]
    parts = [torch.randn(2, width) for width in widths]
    first, *others = on_every_rank(groups, lambda group: group.gather(parts[group.rank], widths))
    assert torch.equal(first, torch.cat(parts, 1)) and others == [None, None]
    numbers = torch.arange(12, dtype=torch.int32).reshape(3, 4)
    on_every_rank(groups, lambda group: group.broadcast(numbers[group.rank]))
    assert numbers.tolist() == [[0, 1, 2, 3]] * 3


def test_abort_ends_a_wait_for_a_peer_that_never_comes(join_groups):
    groups = join_groups()
    threading.Timer(0.2, groups[0].abort).start()
    with pytest.raises((GroupAborted, ConnectionAbortedError)):
        groups[0].all_reduce(torch.zeros(4))
    for group in groups:
        group.close()
