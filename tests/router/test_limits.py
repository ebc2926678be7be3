"""The limits that the router derives from its flags, the model and the shards' memory."""

import pytest

from shardline_proto.shard_pb2 import CacheGroup, ShardInfo
from shardline_router.core.errors import StartupError
from shardline_router.scheduling.sizing import LimitFlags

BLOCK_BYTES = 1024
FULL = CacheGroup(kind=CacheGroup.FULL, block_bytes=BLOCK_BYTES)
SHARD = ShardInfo(context_length=1024, block_size=16, max_step_tokens=256, cache_groups=[FULL])


@pytest.mark.parametrize(
    ("capacity", "total", "kv"),
    [(10**6, 1024, 128 * 1024), (1000, 1024, 4000), (100, 1024, 1024), (10, 160, 160)],
)
def test_defaults_fit_the_model_and_the_memory(capacity, total, kv):
    limits = LimitFlags().resolve(SHARD, capacity)
    assert (limits.max_total_tokens, limits.max_input_tokens) == (total, total - 1)
    assert limits.kv_cache_tokens == kv


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"max_total_tokens": 2000}, "2000.*1024"),
        ({"max_total_tokens": 512}, "512.*160.*--max-total-tokens"),
        ({"kv_cache_tokens": 320}, "320.*160.*--kv-cache-tokens"),
        ({"max_input_tokens": 100, "max_total_tokens": 100}, "--max-input-tokens"),
    ],
)
def test_flags_that_cannot_hold_are_refused(flags, named):
    with pytest.raises(StartupError, match=named):
        LimitFlags(**flags).resolve(SHARD, 10)
