"""The limits that follow from the flags, the model and the shards' memory."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property

from shardline_proto import shard_pb2 as pb
from shardline_router.core.errors import StartupError
from shardline_router.kv_cache.tables import Tables

# A later replica may have less memory, down to this context or half the first one's.
_MIN_CONTEXT_TOKENS = 2048


@dataclass(frozen=True)
class Limits:
    max_input_tokens: int
    max_total_tokens: int
    max_concurrent_requests: int
    blocks: int
    tables: Tables
    max_batch_size: int | None = None
    speculate: int | None = None  # the longest draft
    step_seconds: float = 0  # of a step that reads a prompt beside streams; 0 is any

    @property
    def max_batch_prefill_tokens(self) -> int:
        return self.tables.step_tokens

    @property
    def kv_cache_tokens(self) -> int:
        return _tokens(self.blocks, self.tables)

    @cached_property
    def longest_in_cache(self) -> int:
        """Past kv_cache_tokens where layers slide."""
        return _longest(self.max_total_tokens, self.blocks, self.tables)

    @cached_property
    def longest_with_two_passes(self) -> int:
        return _longest(self.max_total_tokens, self.blocks, self.tables.for_passes(2))

    def tokens_in(self, blocks: int) -> int:
        return -(-blocks * self.tables.block_size // len(self.tables.windows))

    @property
    def slots(self) -> int:
        most = min(self.max_concurrent_requests, self.max_batch_prefill_tokens)
        return min(most, self.max_batch_size or most)

    def longest_sequence(self, passes: int) -> int:
        return self.longest_in_cache if passes == 1 else self.longest_with_two_passes

    def within(self, block_capacity: int) -> "Limits":
        """These limits, with the cache cut down to that capacity and the context to the cache."""
        if block_capacity >= self.blocks:
            return self
        total = _longest(self.max_total_tokens, block_capacity, self.tables)
        return replace(
            self,
            blocks=block_capacity,
            max_total_tokens=total,
            max_input_tokens=min(self.max_input_tokens, total - 1),
        )

    def is_worth_growing(self, to: "Limits", full: "Limits") -> bool:
        """Growing costs a pause and the prefix cache, so a few more blocks do not count."""
        if to.longest_in_cache == full.longest_in_cache > self.longest_in_cache:
            return True
        return 10 * to.blocks >= 11 * self.blocks

    def misfit(self, info: pb.ShardInfo, adapter_bytes: int = 0) -> str | None:
        """Why a shard cannot serve under these limits, even with a smaller cache."""
        context = self.within(block_capacity(info, adapter_bytes)).longest_in_cache
        if context < (needed := min(_MIN_CONTEXT_TOKENS, -(-self.longest_in_cache // 2))):
            # Without its own figure, which changes from one look to the next.
            return f"its free memory holds less than {needed} tokens of KV cache; free some memory"
        if info.gpu and (
            self.max_batch_prefill_tokens > info.step_tokens or self.slots > info.slots
        ):
            return (
                f"it measured its memory for steps of {info.step_tokens} tokens and "
                f"{info.slots} requests; "
                "give it the router's --max-batch-prefill-tokens and --max-concurrent-requests"
            )
        return None


@dataclass(frozen=True)
class LimitFlags:
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_batch_prefill_tokens: int | None = None
    max_concurrent_requests: int = 128
    kv_cache_tokens: int | None = None
    max_batch_size: int | None = None
    speculate: int | None = None
    step_seconds: float = 0

    def resolve(self, info: pb.ShardInfo, block_capacity: int) -> Limits:
        """Fills in what was left open, from the model's context and the shards' memory."""
        context, step_tokens = (
            info.context_length,
            self.max_batch_prefill_tokens or info.step_tokens,
        )
        tables = Tables(info.block_size, step_tokens, tuple(info.windows) or (0,))
        total = self.max_total_tokens or context
        if total > context:
            raise StartupError(
                f"--max-total-tokens is {total}, but the model's context is {context} "
                "tokens; lower it"
            )
        per_request = tables.most_blocks(total)
        if self.kv_cache_tokens:
            flag = "--kv-cache-tokens"
            blocks = tables.blocks_for(self.kv_cache_tokens) * len(tables.windows)
        else:
            # The prefix cache fills whatever it is given, so leave most of a host's memory free.
            useful = per_request * self.max_concurrent_requests
            wanted = block_capacity if info.gpu else min(useful, block_capacity // 4)
            flag, blocks = "--max-total-tokens", max(per_request, wanted)
            if not self.max_total_tokens:
                blocks = max(len(tables.windows), min(blocks, block_capacity))
        if blocks > block_capacity:
            fix = f"lower {flag}" if block_capacity else "choose a smaller model"
            raise StartupError(
                f"the KV cache needs {_tokens(blocks, tables)} tokens, but free memory holds only "
                f"{_tokens(block_capacity, tables)}; {fix} or free some memory"
            )
        total = self.max_total_tokens or _longest(total, blocks, tables)
        if self.max_input_tokens and self.max_input_tokens >= total:
            raise StartupError(
                f"--max-input-tokens is {self.max_input_tokens}, but must be below "
                f"--max-total-tokens, which is {total}"
            )
        longest_input, most = self.max_input_tokens or total - 1, self.max_concurrent_requests
        return Limits(
            longest_input,
            total,
            most,
            blocks,
            tables,
            self.max_batch_size,
            self.speculate,
            self.step_seconds,
        )


def block_capacity(info: pb.ShardInfo, adapter_bytes: int) -> int:
    """On a GPU adapters take their room at once, and up to 512 MiB more to work in."""
    taken = adapter_bytes + min(adapter_bytes, 512 << 20) if info.gpu else 0
    return max(0, info.block_capacity - (taken and -(-taken // info.block_bytes)))


def _tokens(blocks: int, tables: Tables) -> int:
    """If every layer kept every token."""
    return blocks // len(tables.windows) * tables.block_size


def _longest(most: int, blocks: int, tables: Tables) -> int:
    return bisect_right(range(1, most + 1), blocks, key=tables.most_blocks)
