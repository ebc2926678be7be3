"""The scheduler's output: what one forward pass computes."""

from collections import abc
from dataclasses import dataclass, field

from shardline_router.core.tiles import Tile
from shardline_router.kv_cache.offload import Blocks
from shardline_router.kv_cache.updates import CacheUpdates
from shardline_router.scheduling.sequence import Sequence


@dataclass(slots=True)
class Chunk:
    """One sequence's tokens in a step, from position `start` up to `end`."""

    sequence: Sequence
    epoch: int  # the sequence's, when the chunk was scheduled
    slot: int
    start: int
    end: int
    num_outputs: int  # each of its last `num_outputs` tokens gives an output for the next position
    draft: abc.Sequence[int] = ()  # its last tokens, which the step verifies

    @property
    def is_valid(self) -> bool:
        """False once the sequence has ended or was preempted. The outputs are then dropped."""
        return self.epoch == self.sequence.epoch


@dataclass(slots=True)
class DraftInput:
    """Tokens from `start` to `end` for the draft model, which then fills in the chunk's draft."""

    chunk: Chunk
    draft_slot: int
    start: int
    end: int


@dataclass(slots=True)
class Transfers:
    """As in offload.proto. Restores are listed by their ids."""

    saves: Blocks = field(default_factory=dict)
    restores: dict[int, Blocks] = field(default_factory=dict)
    cancels: list[int] = field(default_factory=list)


@dataclass(slots=True)
class ScheduledStep:
    cache_updates: CacheUpdates
    transfers: Transfers | None = None  # to and from the shards' tiers, before the forward pass
    placed_adapters: list[str] = field(default_factory=list)  # ids to copy to the device first
    new_sequences: list[Sequence] = field(default_factory=list)  # those that get a slot
    chunks: list[Chunk] = field(default_factory=list)
    masked_chunks: list[Chunk] = field(default_factory=list)  # those that sample under a grammar
    draft_inputs: list[DraftInput] = field(default_factory=list)
    dropped_tiles: list[int] = field(default_factory=list)  # ids of encodings to forget first
    new_tiles: list[Tile] = field(default_factory=list)  # for the vision tower to encode
    tile_sizes: dict[int, int] = field(default_factory=dict)  # of the tiles that it reads, by id
    num_tokens: int = 0
    num_draft_tokens: int = 0  # included in num_tokens
    num_logprobs: int = 0
    num_admitted_tokens: int = 0  # the total length of new_sequences
    # What is left of the budget for prefill. None until a sequence needs more than one token.
    prefill_tokens_left: int | None = None
    admits: bool = True  # False once the first waiting sequence has to wait for the next step

    @property
    def num_new_tile_tokens(self) -> int:
        return sum(tile.num_tokens for tile in self.new_tiles)
