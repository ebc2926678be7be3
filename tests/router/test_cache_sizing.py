"""From the cache groups and the memory that the shards report, to the sizes of the pools."""

import pytest

from shardline_proto.shard_pb2 import CacheGroup, ShardInfo
from shardline_router.core.errors import StartupError
from shardline_router.scheduling.sizing import LimitFlags

MIB = 1 << 20


def shard(memory, block_bytes=MIB, windows=(0,), gpu=True, context=1024, state_bytes=0):
    groups = [{"kind": CacheGroup.SLIDING if w else CacheGroup.FULL, "window": w} for w in windows]
    groups = [group | {"block_bytes": block_bytes} for group in groups]
    if state_bytes:
        groups.insert(0, {"kind": CacheGroup.RECURRENT, "block_bytes": state_bytes})
    return ShardInfo(
        context_length=context, block_size=16, max_step_tokens=64, slots=128, gpu=gpu,
        cache_bytes=memory,
        cache_groups=[CacheGroup(**g, scaling_pass=on) for on in (False, True) for g in groups],
    )  # fmt: skip


def test_a_gpu_uses_all_its_memory_and_refuses_limits_above_those_it_measured():
    gpu = shard(5000 * MIB)
    limits = LimitFlags().limits_on([gpu])
    assert (limits.blocks, limits.max_step_tokens, limits.misfit(gpu)) == (5000, 64, None)
    assert "measured" in LimitFlags(max_batch_prefill_tokens=65).limits_on([gpu]).misfit(gpu)
    gpu.slots = 63
    assert "measured" in limits.misfit(gpu)


def test_only_a_gpu_sets_memory_aside_for_adapters():
    assert LimitFlags().limits_on([shard(5000 * MIB)], 1024 * MIB).blocks == 5000 - 1024 - 512
    assert LimitFlags().limits_on([shard(5000 * MIB, gpu=False)], 1024 * MIB).blocks == 5000 // 4


def test_the_shard_that_holds_the_fewest_blocks_decides():
    shards = [shard(1000 * MIB), shard(1500 * MIB, block_bytes=3 * MIB)]
    assert LimitFlags().limits_on(shards).blocks == 500


def test_sliding_layers_fit_a_longer_context_in_the_same_cache():
    sliding = shard(1000 * MIB, windows=(0, 128), context=8192)
    limits = LimitFlags(kv_cache_tokens=1024).limits_on([sliding])
    assert (limits.kv_cache_tokens, limits.max_total_tokens) == (1024, (128 - 13) * 16)


def test_an_xlora_fits_half_as_many_tokens():
    limits = LimitFlags(kv_cache_tokens=512).limits_on([shard(1000 * MIB)])
    assert [limits.longest_sequence(scaling_pass) for scaling_pass in (False, True)] == [512, 256]


def test_attention_alone_needs_no_state_pool():
    assert LimitFlags().limits_on([shard(5000 * MIB)]).state_blocks == 0


def test_small_states_get_eight_blocks_a_slot_and_cost_few_kv_blocks():
    limits = LimitFlags().limits_on([shard(5000 * MIB, state_bytes=MIB // 16)])
    assert (limits.slots, limits.state_blocks, limits.blocks) == (64, 8 * 64 + 32, 5000 - 34)


@pytest.mark.parametrize(("gpu", "states", "slots"), [(True, 100, 48), (False, 50, 23)])
def test_large_states_get_a_share_of_the_memory_and_limit_the_slots(gpu, states, slots):
    limits = LimitFlags().limits_on([shard(8000 * MIB, state_bytes=40 * MIB, gpu=gpu)])
    assert (limits.state_blocks, limits.slots) == (states, slots)
    assert 40 * limits.state_blocks + limits.blocks <= 8000


def test_both_pools_fit_on_each_of_uneven_shards():
    large_states = shard(8000 * MIB, state_bytes=80 * MIB)
    large_blocks = shard(8000 * MIB, block_bytes=4 * MIB, state_bytes=40 * MIB)
    limits = LimitFlags().limits_on([large_states, large_blocks])
    assert (limits.state_blocks, limits.blocks) == (50, (8000 - 50 * 40) // 4)


def test_a_smaller_replica_has_fewer_states_and_grows_to_get_them_back():
    full = LimitFlags(kv_cache_tokens=1024).limits_on([shard(8000 * MIB, state_bytes=40 * MIB)])
    small = full.within([shard(4000 * MIB, state_bytes=40 * MIB)])
    assert (small.state_blocks, small.slots, small.blocks) == (50, 23, full.blocks)
    assert small.is_worth_growing(full, full) and not small.is_worth_growing(small, full)
    assert full.within([shard(16000 * MIB, state_bytes=40 * MIB)]) == full


def test_memory_that_cannot_hold_a_few_states_is_refused():
    with pytest.raises(StartupError, match="choose a smaller model"):
        LimitFlags().limits_on([shard(300 * MIB, state_bytes=40 * MIB)])
