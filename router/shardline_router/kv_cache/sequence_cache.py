"""The cache manager's record of one sequence."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shardline_router.core.tiles import TileSpan
from shardline_router.kv_cache.block_pool import extend_block_hashes


@dataclass(slots=True, eq=False)
class SequenceCache:
    """Whoever makes the sequence sets the first group of fields. The rest are the manager's."""

    tokens: list[int]  # the sequence's list of confirmed tokens, not a copy
    prompt_length: int
    # Only the cache of this many tokens may come from, or go to, other sequences.
    max_shared_tokens: int
    # Stands for all besides the tokens that decides what its blocks hold, such as adapters.
    salt: bytes = b""
    scaling_pass: bool = False  # whether it also uses the groups of X-LoRA's scaling pass
    tiles: Sequence[TileSpan] = ()  # of the prompt's images, in order
    # Whether a tile's tokens see each other. No chunk or prefix hit may then end inside one.
    tiles_see_ahead: bool = False
    block_hashes: list[bytes] = field(default_factory=list)  # extended when needed

    slot: int = 0
    tables: list[list[int]] = field(default_factory=list)  # one for each KV group that it uses
    num_cached_blocks: int = 0  # entries of each table that were offered to the prefix cache
    unverified_from: int | None = None  # the start of its chunk with a draft, if one is in flight

    def hash_full_blocks(self, block_size: int) -> None:
        extend_block_hashes(self.block_hashes, self.tokens, block_size, self.salt, self.tiles)
