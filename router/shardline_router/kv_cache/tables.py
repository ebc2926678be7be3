"""Each group of layers has a block table. A sliding group needs only its window's blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardline_router.kv_cache.block_pool import BlockPool

GONE = -1  # in a table: before the window


@dataclass(frozen=True)
class Tables:
    block_size: int
    step_tokens: int
    windows: Sequence[int] = (0,)  # by group; 0 is none

    def for_passes(self, count: int) -> "Tables":
        """X-LoRA's scaling pass has every group again."""
        return replace(self, windows=tuple(self.windows) * count)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def first_read(self, group: int, position: int) -> int:
        """The index of the first block that the token at `position` attends to."""
        window = self.windows[group]
        return max(0, position + 1 - window) // self.block_size if window else 0

    def most_blocks(self, tokens: int) -> int:
        """That a sequence holds at any time, up to this length."""
        whole = self.blocks_for(tokens)
        return sum(
            min(whole, self.blocks_for(window + self.step_tokens) + 1) if window else whole
            for window in self.windows
        )

    def cached(self, pool: BlockPool, keys: list[bytes]) -> list[list[int]]:
        """Each group's table for the longest prefix of which all have what they would read."""
        groups = range(len(self.windows))
        tables: list[list[int]] = [[] for _ in groups]
        held_from, length = [0] * len(groups), 0
        for index, key in enumerate(keys):
            for group, table in enumerate(tables):
                table.append(pool.find(group, key, GONE))
                if table[-1] == GONE:
                    held_from[group] = index + 1
            position = (index + 1) * self.block_size
            if all(held_from[group] <= self.first_read(group, position) for group in groups):
                length = index + 1
            elif any(held_from[group] and not self.windows[group] for group in groups):
                break
        firsts = [self.first_read(group, length * self.block_size) for group in groups]
        return [[GONE] * f + table[f:length] for f, table in zip(firsts, tables, strict=True)]
