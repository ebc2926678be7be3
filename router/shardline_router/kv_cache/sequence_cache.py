"""The cache manager's record of one sequence."""

from dataclasses import dataclass, field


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
    block_hashes: list[bytes] = field(default_factory=list)  # extended when needed

    slot: int = 0
    tables: list[list[int]] = field(default_factory=list)  # one for each KV group that it uses
    num_cached_blocks: int = 0  # entries of each table that were offered to the prefix cache
    unverified_from: int | None = None  # the start of its chunk with a draft, if one is in flight
