"""How many blocks fit in the shards' memory.

All shards of a replica use the same block numbers. Under an uneven split their blocks differ in
size, so the shard that holds the fewest decides.
"""

from collections.abc import Sequence

from shardline_proto import shard_pb2 as pb

_MAX_ADAPTER_WORKSPACE_BYTES = 512 << 20


def block_capacity(shards: Sequence[pb.ShardInfo], adapter_bytes: int) -> int:
    return min(
        _cache_bytes(info, adapter_bytes) // info.cache_groups[0].block_bytes for info in shards
    )


def _cache_bytes(info: pb.ShardInfo, adapter_bytes: int) -> int:
    """A GPU allocates the whole adapter pool at once, and needs a workspace beside it."""
    reserved = adapter_bytes + min(adapter_bytes, _MAX_ADAPTER_WORKSPACE_BYTES) if info.gpu else 0
    return max(0, info.cache_bytes - reserved)
