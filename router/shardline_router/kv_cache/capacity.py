"""Divides the shards' memory between the pool of KV blocks and the pool of recurrent states.

All shards of a replica use the same block numbers. Under an uneven split their blocks differ in
size, so the shard that holds the fewest decides.
"""

from collections.abc import Sequence

from shardline_proto import shard_pb2 as pb
from shardline_router.kv_cache.states import RESERVED_BLOCKS

_MAX_ADAPTER_WORKSPACE_BYTES = 512 << 20
# A slot needs its running state and a snapshot. With more, snapshots outlive their requests.
_MIN_STATES_PER_SLOT, _STATES_PER_SLOT = 2, 8
_DRAFT_STATES = 32  # on top, so that a server with few slots can verify long drafts
_MIN_STATES = RESERVED_BLOCKS + 2 * _MIN_STATES_PER_SLOT


def num_state_blocks(shards: Sequence[pb.ShardInfo], adapter_bytes: int, slots: int) -> int:
    """The size of the state pool for up to `slots` sequences; 0 if the model has no states.

    The pool takes at most half of a GPU's cache memory, or a quarter of a host's free memory.
    """
    sizes = [
        _cache_bytes(info, adapter_bytes) // (2 if info.gpu else 4) // state_bytes
        for info in shards
        if (state_bytes := _block_bytes(info, recurrent=True))
    ]
    return max(_MIN_STATES, min(*sizes, _STATES_PER_SLOT * slots + _DRAFT_STATES)) if sizes else 0


def max_slots(state_blocks: int) -> int:
    """How many sequences may run at once with a state pool of this size."""
    return (state_blocks - RESERVED_BLOCKS) // _MIN_STATES_PER_SLOT


def block_capacity(shards: Sequence[pb.ShardInfo], adapter_bytes: int, state_blocks: int) -> int:
    """How many KV blocks fit beside the state pool."""

    def on_shard(info: pb.ShardInfo) -> int:
        state_bytes = state_blocks * _block_bytes(info, recurrent=True)
        kv_bytes = max(0, _cache_bytes(info, adapter_bytes) - state_bytes)
        return kv_bytes // _block_bytes(info, recurrent=False)

    return min(map(on_shard, shards))


def _block_bytes(info: pb.ShardInfo, recurrent: bool) -> int:
    groups = (g for g in info.cache_groups if (g.kind == pb.CacheGroup.RECURRENT) == recurrent)
    return max((group.block_bytes for group in groups), default=0)


def _cache_bytes(info: pb.ShardInfo, adapter_bytes: int) -> int:
    """A GPU allocates the whole adapter pool at once, and needs a workspace beside it."""
    reserved = adapter_bytes + min(adapter_bytes, _MAX_ADAPTER_WORKSPACE_BYTES) if info.gpu else 0
    return max(0, info.cache_bytes - reserved)
