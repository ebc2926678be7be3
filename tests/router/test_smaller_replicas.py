"""What a replica may do when it has less memory than the first one had."""

import pytest

from shardline_proto.shard_pb2 import CacheGroup, ShardInfo
from shardline_router.scheduling.sizing import LimitFlags


def gpu(blocks, context=32768):
    return ShardInfo(
        context_length=context,
        block_size=16,
        cache_bytes=1000 * blocks,
        cache_groups=[CacheGroup(block_bytes=1000)],
        max_step_tokens=256,
        slots=128,
        gpu=True,
    )


def first(blocks, context=32768):
    """On a GPU the cache takes every block that was measured."""
    return LimitFlags().limits_on([gpu(blocks, context)])


@pytest.mark.parametrize(
    ("blocks", "cache", "context"),
    [(5000, 64000, 32768), (3999, 63984, 32768), (2047, 32752, 32752), (128, 2048, 2048)],
)
def test_the_cache_shrinks_and_then_the_context(blocks, cache, context):
    assert first(4000).misfit(gpu(blocks)) is None
    limits = first(4000).within([gpu(blocks)])
    assert (limits.kv_cache_tokens, limits.max_total_tokens) == (cache, context)
    assert limits.max_input_tokens == context - 1


@pytest.mark.parametrize(("context", "min_blocks"), [(32768, 128), (1024, 32)])
def test_too_little_is_refused(context, min_blocks):
    limits = first(4000, context)
    assert limits.misfit(gpu(min_blocks, context)) is None
    for blocks in (min_blocks - 1, 0):
        assert f"less than {16 * min_blocks} tokens" in limits.misfit(gpu(blocks, context))


@pytest.mark.parametrize(
    ("now", "possible", "grows"),
    [(3999, 4000, False), (3000, 3299, False), (3000, 3300, True), (2047, 2048, True)],
)
def test_it_grows_for_a_tenth_more_or_for_the_whole_context(now, possible, grows):
    full = first(4000)
    assert full.within([gpu(now)]).is_worth_growing(full.within([gpu(possible)]), full) == grows
