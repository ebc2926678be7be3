"""A pool of equal blocks, and the prefix cache over them."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from shardline_router.core.tiles import TileSpan, spans_between

NULL_BLOCK = -1  # a cache miss, or a block table's entry that has left the sliding window


def extend_block_hashes(
    block_hashes: list[bytes],
    tokens: list[int],
    block_size: int,
    salt: bytes = b"",
    tiles: Sequence[TileSpan] = (),
) -> None:
    """Appends the hashes of the full blocks that lack one.

    A block's hash covers the previous hash and the block's tokens, so it stands for the salt and
    for every token up to the block's end. All images have the same token id, so it also covers the
    tiles that lie in the block.
    """
    for index in range(len(block_hashes), len(tokens) // block_size):
        parent = block_hashes[-1] if block_hashes else hashlib.sha256(salt).digest()
        start, end = index * block_size, (index + 1) * block_size
        content = array("I", tokens[start:end]).tobytes()
        for span in spans_between(tiles, start, end) if tiles else ():
            content += span.start.to_bytes(4) + span.tile.digest
        block_hashes.append(hashlib.sha256(parent + content).digest())


class BlockPool:
    """Counts references to blocks, and finds cached ones by group and hash.

    A block without references is free. If it is cached, it can still be found until `allocate`
    evicts it. Eviction starts only when no uncached block is free, with the least recently used.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._ref_counts: dict[int, int] = {}
        self._uncached: list[int] = []  # free
        self._evictable: OrderedDict[int, None] = OrderedDict()  # free and cached, oldest first
        # Blocks from this one up were never used. They go last, as they take no host memory yet.
        self._first_unused = 0
        self._by_hash: dict[tuple[int, bytes], int] = {}
        self._hash_of: dict[int, tuple[int, bytes]] = {}

    @property
    def in_use(self) -> int:
        return len(self._ref_counts)

    @property
    def num_free(self) -> int:
        return self.size - len(self._ref_counts)

    def find(self, group: int, block_hash: bytes) -> int:
        return self._by_hash.get((group, block_hash), NULL_BLOCK)

    def is_shared(self, block: int) -> bool:
        return self._ref_counts[block] > 1

    def count_evictable(self, blocks: list[int]) -> int:
        return sum(block in self._evictable for block in blocks)

    def touch(self, blocks: list[int]) -> None:
        """Adds a reference to each of these cached blocks."""
        for block in blocks:
            self._evictable.pop(block, None)
            self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def allocate(self) -> int:
        """Gives a block with one reference. The caller has checked `num_free`."""
        if self._uncached:
            block = self._uncached.pop()
        elif self._first_unused < self.size:
            block = self._first_unused
            self._first_unused += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._by_hash[self._hash_of.pop(block)]
        self._ref_counts[block] = 1
        return block

    def cache(self, block: int, group: int, block_hash: bytes) -> None:
        """Lets `find` give this block, unless another block already has the hash."""
        if self._by_hash.setdefault((group, block_hash), block) == block:
            self._hash_of[block] = group, block_hash

    def uncache(self, blocks: list[int]) -> None:
        for block in blocks:
            if block_hash := self._hash_of.pop(block, None):
                del self._by_hash[block_hash]
                if block in self._evictable:
                    del self._evictable[block]
                    self._uncached.append(block)

    def free(self, blocks: list[int]) -> None:
        """Drops a reference to each. The last is evicted first, so a prefix outlives its tail."""
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            del self._ref_counts[block]
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._uncached.append(block)
