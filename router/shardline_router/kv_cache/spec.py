"""What the model's layers cache, as the shards declare it, and the block counts that follow."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from shardline_proto import shard_pb2 as pb


class CacheGroup(NamedTuple):
    """Layers that cache alike, and so share one block table for each sequence."""

    id: int = 0  # its index in ShardInfo.cache_groups
    window: int = 0  # of sliding attention, in tokens; 0 for full attention
    scaling_pass: bool = False  # only a sequence with an X-LoRA uses it

    def first_block_read(self, position: int, block_size: int) -> int:
        """The index of the first block that the token at `position` attends to."""
        return max(0, position + 1 - self.window) // block_size if self.window else 0


@dataclass(frozen=True)
class CacheConfig:
    """The cache groups of one model. It is the same on every replica, whatever their memory."""

    block_size: int
    max_step_tokens: int
    kv_groups: tuple[CacheGroup, ...]  # at least one
    state_groups: tuple[CacheGroup, ...] = ()  # recurrent; at most one for each pass

    @classmethod
    def of(cls, info: pb.ShardInfo, max_step_tokens: int) -> "CacheConfig":
        kv_groups: list[CacheGroup] = []
        state_groups: list[CacheGroup] = []
        for id, group in enumerate(info.cache_groups or [pb.CacheGroup()]):
            groups = state_groups if group.kind == pb.CacheGroup.RECURRENT else kv_groups
            groups.append(CacheGroup(id, group.window, group.scaling_pass))
        return cls(info.block_size, max_step_tokens, tuple(kv_groups), tuple(state_groups))

    @cached_property
    def base_groups(self) -> tuple[CacheGroup, ...]:
        """The KV groups that every sequence uses."""
        return tuple(group for group in self.kv_groups if not group.scaling_pass)

    def groups_for(self, scaling_pass: bool) -> tuple[CacheGroup, ...]:
        return self.kv_groups if scaling_pass else self.base_groups

    def state_groups_for(self, scaling_pass: bool) -> tuple[int, ...]:
        """The ids of the recurrent groups that a sequence uses."""
        return tuple(g.id for g in self.state_groups if scaling_pass or not g.scaling_pass)

    def blocks_for(self, num_tokens: int) -> int:
        """The length of a block table for that many tokens."""
        return -(-num_tokens // self.block_size)

    def max_blocks(self, num_tokens: int, scaling_pass: bool = False) -> int:
        """The most KV blocks that a sequence holds at any time while it grows to this length."""
        table_length = self.blocks_for(num_tokens)
        return sum(
            # A chunk's first token reads a whole window, which may start inside a block.
            min(table_length, self.blocks_for(group.window + self.max_step_tokens) + 1)
            if group.window
            else table_length
            for group in self.groups_for(scaling_pass)
        )
