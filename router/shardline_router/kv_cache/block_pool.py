"""KV blocks, and the prefix cache over them."""

import hashlib
from array import array
from collections import OrderedDict


def extend_keys(keys: list[bytes], tokens: list[int], block_size: int, salt: bytes = b"") -> None:
    """Adds the keys of full blocks that lack one. A key stands for all the tokens up to it,
    and for the salt."""
    for index in range(len(keys), len(tokens) // block_size):
        own = array("I", tokens[index * block_size : (index + 1) * block_size])
        keys.append(
            hashlib.sha256(
                (keys[-1] if keys else hashlib.sha256(salt).digest()) + own.tobytes()
            ).digest()
        )


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._users: dict[int, int] = {}
        self._blank: list[int] = []
        self._untouched = 0  # blocks from here up were never used, so they take no memory yet
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, unused, least recent first
        self._by_key: dict[tuple[int, bytes], int] = {}
        self._key_of: dict[int, tuple[int, bytes]] = {}

    @property
    def in_use(self) -> int:
        return len(self._users)

    @property
    def free(self) -> int:
        return self.size - len(self._users)

    def find(self, group: int, key: bytes, default: int) -> int:
        return self._by_key.get((group, key), default)

    def count_idle(self, blocks: list[int]) -> int:
        return sum(block in self._idle for block in blocks)

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1

    def take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._untouched < self.size:
            block, self._untouched = self._untouched, self._untouched + 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_key[self._key_of.pop(block)]
        self._users[block] = 1
        return block

    def publish(self, block: int, group: int, key: bytes) -> None:
        if self._by_key.setdefault((group, key), block) == block:
            self._key_of[block] = group, key

    def withdraw(self, blocks: list[int]) -> None:
        """Takes blocks that are in use out of the prefix cache."""
        for block in blocks:
            if key := self._key_of.pop(block, None):
                del self._by_key[key]

    def release(self, blocks: list[int]) -> None:
        # Last first, so that a prefix outlives what follows it.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block]:
                continue
            del self._users[block]
            if block in self._key_of:
                self._idle[block] = None
            else:
                self._blank.append(block)
