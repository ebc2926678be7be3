"""The router's calls about offloaded blocks, to shards that disagree, lag or hang."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from shardline_proto import offload_pb2
from shardline_proto import shard_pb2 as pb
from shardline_router.kv_cache.offload import OffloadingCacheManager
from shardline_router.kv_cache.spec import CacheConfig
from shardline_router.replicas import offload
from shardline_router.scheduling import estimates
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sequence import Sequence

INFO = pb.ShardInfo(block_size=4, cache_groups=[pb.CacheGroup(block_bytes=1)], disk_tier_bytes=1)
DEADLINES = {
    "lookup": (offload, "_LOOKUP_SECONDS"),
    "restore": (estimates, "_MIN_PATIENCE_SECONDS"),
}


def shard(found=6, restored=6, hangs_in=None, seconds=0):
    """It finds, and then restores, that many of the first blocks."""

    async def find_blocks(blocks):
        await asyncio.sleep(3600 * (hangs_in == "lookup"))
        tiers = bytes([2] * found).ljust(len(blocks.groups), b"\0")
        return offload_pb2.FoundBlocks(tiers=tiers, disk_bytes_per_second=1e9)

    async def await_restore(id):
        await asyncio.sleep(3600 if hangs_in == "restore" else seconds)
        return offload_pb2.RestoreResult(restored=bytes([1] * restored).ljust(6, b"\0"))

    return SimpleNamespace(info=INFO, find_blocks=find_blocks, await_restore=await_restore)


async def hit_after_restore(shards, num_steps_in_flight=0):
    scheduler = Scheduler(OffloadingCacheManager(CacheConfig.of(INFO, 64), 20), 2)
    offloader = offload.Offloader(shards, scheduler, lambda: None)
    offloader.restorer.num_scheduled = num_steps_in_flight
    scheduler.add(sequence := Sequence(list(range(41)), 1))
    async with asyncio.TaskGroup() as offloader.tasks:
        assert scheduler.schedule() is None
    assert scheduler.schedule().new_sequences == [sequence]
    return sequence.initial_hit_tokens


@pytest.fixture(autouse=True)
def deadline(monkeypatch):
    """Sets a call's deadline. All start long, so that a pause of this process trips none."""

    def set_seconds(call, seconds):
        monkeypatch.setattr(*DEADLINES[call], seconds)

    for call in DEADLINES:
        set_seconds(call, 30)
    return set_seconds


def test_a_block_counts_only_if_every_shard_has_found_and_restored_it():
    assert asyncio.run(hit_after_restore([shard(found=9), shard()])) == 6 * 4
    assert asyncio.run(hit_after_restore([shard(), shard(restored=3)])) == 3 * 4


@pytest.mark.parametrize("call", DEADLINES)
def test_the_sequence_is_computed_if_one_shard_hangs(deadline, call):
    deadline(call, 0.3)
    assert asyncio.run(hit_after_restore([shard(), shard(hangs_in=call)])) == 0


def test_a_pause_of_the_router_does_not_count_against_a_restore(deadline):
    paused = shard()
    answer = paused.await_restore

    async def await_restore(id):
        await asyncio.sleep(0.01)
        time.sleep(0.5)  # noqa: ASYNC251
        await asyncio.sleep(0.01)
        return await answer(id)

    paused.await_restore = await_restore
    deadline("restore", 0.4)
    assert asyncio.run(hit_after_restore([paused])) == 6 * 4


def test_the_time_behind_a_long_step_does_not_count_against_a_restore(deadline):
    deadline("restore", 0.3)
    assert asyncio.run(hit_after_restore([shard(seconds=0.6)], num_steps_in_flight=1)) == 6 * 4
