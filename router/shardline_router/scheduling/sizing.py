"""The limits that follow from the flags, the model and the shards' memory."""

import copy
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from shardline_proto import shard_pb2 as pb
from shardline_router.core.errors import StartupError
from shardline_router.core.limits import MAX_COUNT
from shardline_router.kv_cache.capacity import block_capacity, max_slots, num_state_blocks
from shardline_router.kv_cache.manager import KVCacheManager
from shardline_router.kv_cache.offload import OffloadingCacheManager
from shardline_router.kv_cache.spec import CacheConfig, CacheGroup

# A later replica may have less memory, as long as it holds this context or half the first one's.
_MIN_CONTEXT_TOKENS = 2048
# By default the cache of encoded images has this much memory, or more if it takes more to hold
# this many tokens, which is a large image. It never takes over a quarter of the free memory.
_IMAGE_CACHE_BYTES, _IMAGE_CACHE_TOKENS = 256 << 20, 16_384
# A tile whose tokens see each other must fit in one step, and Gemma's have up to 1,120 tokens.
_MIN_STEP_TOKENS_FOR_TILES = 1280


@dataclass(frozen=True)
class Limits:
    """The sizes of one replica, and so of the requests that it can serve."""

    max_input_tokens: int
    max_total_tokens: int
    max_concurrent_requests: int
    blocks: int  # 0 if the model pools, as it then has no cache
    cache_config: CacheConfig
    state_blocks: int = 0  # 0 if the model has no recurrent layers
    max_batch_size: int | None = None
    max_draft_tokens: int | None = None
    step_seconds: float | None = 0  # see PrefillBudget
    image_cache_tokens: int = 0  # 0 if the model has no vision tower
    prefix_caching: bool = True

    @property
    def max_step_tokens(self) -> int:
        """A step's whole token budget, which --max-batch-prefill-tokens sets."""
        return self.cache_config.max_step_tokens

    @property
    def slots(self) -> int:
        slots = min(self.max_concurrent_requests, self.max_step_tokens)
        if self.state_blocks:
            slots = min(slots, max_slots(self.state_blocks))
        return min(slots, self.max_batch_size or slots)

    @property
    def kv_cache_tokens(self) -> int:
        return _tokens_held(self.cache_config, self.blocks)

    @cached_property
    def longest_in_cache(self) -> int:
        """The longest sequence that fits. With sliding windows it can exceed kv_cache_tokens."""
        return _longest(self.cache_config, self.blocks, self.max_total_tokens)

    @cached_property
    def _longest_with_scaling_pass(self) -> int:
        """The same for a sequence with an X-LoRA, which uses more cache groups."""
        return _longest(self.cache_config, self.blocks, self.max_total_tokens, scaling_pass=True)

    def longest_sequence(self, scaling_pass: bool) -> int:
        return self._longest_with_scaling_pass if scaling_pass else self.longest_in_cache

    def tokens_in(self, blocks: int) -> int:
        """Converts a count of blocks to tokens for the metrics, rounding up."""
        return -(-blocks * self.cache_config.block_size // len(self.cache_config.base_groups))

    def new_cache_manager(self, offloads: bool = False) -> KVCacheManager:
        manager = OffloadingCacheManager if offloads else KVCacheManager
        return manager(self.cache_config, self.blocks, self.state_blocks)

    def within(self, shards: Sequence[pb.ShardInfo], adapter_bytes: int = 0) -> "Limits":
        """These limits, with the cache cut to the shards' memory, and the context to the cache."""
        if shards[0].task != pb.GENERATE:
            return self
        shards = _less_image_cache(shards, self.image_cache_tokens)
        state_blocks = min(self.state_blocks, num_state_blocks(shards, adapter_bytes, self.slots))
        capacity = block_capacity(shards, adapter_bytes, state_blocks)
        if capacity >= self.blocks:
            return replace(self, state_blocks=state_blocks)
        total = _longest(self.cache_config, capacity, self.max_total_tokens)
        return replace(
            self,
            blocks=capacity,
            state_blocks=state_blocks,
            max_total_tokens=total,
            max_input_tokens=min(self.max_input_tokens, total - 1),
        )

    def is_worth_growing(self, to: "Limits", full: "Limits") -> bool:
        """Growing costs a pause and the prefix cache. So it must bring back the full context, or
        add a tenth to one of the pools."""
        if to.longest_in_cache == full.longest_in_cache > self.longest_in_cache:
            return True
        more_states = 10 * to.state_blocks >= 11 * self.state_blocks > 0
        return more_states or 10 * to.blocks >= 11 * self.blocks

    def misfit(self, info: pb.ShardInfo, adapter_bytes: int = 0) -> str | None:
        """Why a shard cannot serve under these limits, even with a smaller cache."""
        context = self.within([info], adapter_bytes).longest_in_cache
        if context < (needed := min(_MIN_CONTEXT_TOKENS, -(-self.longest_in_cache // 2))):
            # The shard's figure is left out: it keeps changing, and each new text is logged.
            return f"its free memory holds less than {needed} tokens of KV cache; free some memory"
        if info.gpu and (self.max_step_tokens > info.max_step_tokens or self.slots > info.slots):
            return (
                f"it measured its memory for steps of {info.max_step_tokens} tokens and "
                f"{info.slots} requests; "
                "give it the router's --max-batch-prefill-tokens and --max-concurrent-requests"
            )
        return None


@dataclass(frozen=True)
class LimitFlags:
    """The limits as the user gave them. None leaves one to the model and the memory."""

    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_batch_prefill_tokens: int | None = None
    max_concurrent_requests: int = 128
    kv_cache_tokens: int | None = None
    max_batch_size: int | None = None
    speculate: int | None = None
    step_seconds: float | None = 0
    image_cache_mb: int | None = None
    prefix_caching: bool = True

    def limits_on(self, shards: Sequence[pb.ShardInfo], adapter_bytes: int = 0) -> Limits:
        """The limits for the first replica. Raises StartupError if the flags cannot hold."""
        image_tokens = self._image_cache_tokens(shards)
        shards = _less_image_cache(shards, image_tokens)
        step_tokens = self._step_tokens(shards[0])
        slots = min(self.max_concurrent_requests, step_tokens, self.max_batch_size or step_tokens)
        state_blocks = num_state_blocks(shards, adapter_bytes, slots)
        limits = self.resolve(shards[0], block_capacity(shards, adapter_bytes, state_blocks))
        return replace(
            limits,
            state_blocks=state_blocks,
            image_cache_tokens=image_tokens,
            prefix_caching=self.prefix_caching,
        )

    def limits_for_pooling(self, info: pb.ShardInfo, trained_tokens: int | None) -> Limits:
        """`trained_tokens` is the checkpoint's longest input, which a flag may lower or raise."""
        flags = {
            "--max-input-tokens": self.max_input_tokens,
            "--max-total-tokens": self.max_total_tokens,
        }
        for flag, value in flags.items():
            _check_context(flag, value or 0, info)
        default = min(trained_tokens or info.context_length, info.context_length)
        longest = min(filter(None, flags.values()), default=default)
        return Limits(
            max_input_tokens=longest,
            max_total_tokens=longest,
            max_concurrent_requests=self.max_concurrent_requests,
            blocks=0,
            cache_config=CacheConfig(1, self._step_tokens(info), (CacheGroup(),)),
            max_batch_size=self.max_batch_size,
        )

    def _step_tokens(self, info: pb.ShardInfo) -> int:
        for_tiles = _MIN_STEP_TOKENS_FOR_TILES if info.tiles_see_ahead and not info.gpu else 0
        return self.max_batch_prefill_tokens or max(info.max_step_tokens, for_tiles)

    def _image_cache_tokens(self, shards: Sequence[pb.ShardInfo]) -> int:
        info, free_bytes = shards[0], min(shard.cache_bytes for shard in shards)
        if not info.has_vision:
            return 0
        if self.image_cache_mb is not None:
            if self.image_cache_mb << 20 >= free_bytes:
                raise StartupError(
                    f"--image-cache-mb is {self.image_cache_mb}, but only {free_bytes >> 20} MiB "
                    "are free for it and the KV cache; lower it or free some memory"
                )
            return min((self.image_cache_mb << 20) // info.image_token_bytes, MAX_COUNT)
        large_image = min(_IMAGE_CACHE_TOKENS, self.max_total_tokens or info.context_length)
        wanted = max(_IMAGE_CACHE_BYTES, large_image * info.image_token_bytes)
        return min(wanted, free_bytes // 4) // info.image_token_bytes

    def resolve(self, info: pb.ShardInfo, capacity: int) -> Limits:
        """Fills in what the flags left open, for memory that holds `capacity` KV blocks."""
        config = CacheConfig.of(info, self._step_tokens(info))
        total = self.max_total_tokens or info.context_length
        _check_context("--max-total-tokens", total, info)
        blocks = self._num_blocks(config, total, capacity, info.gpu)
        total = self.max_total_tokens or _longest(config, blocks, total)
        if self.max_input_tokens and self.max_input_tokens >= total:
            raise StartupError(
                f"--max-input-tokens is {self.max_input_tokens}, but must be below "
                f"--max-total-tokens, which is {total}"
            )
        return Limits(
            max_input_tokens=self.max_input_tokens or total - 1,
            max_total_tokens=total,
            max_concurrent_requests=self.max_concurrent_requests,
            blocks=blocks,
            cache_config=config,
            max_batch_size=self.max_batch_size,
            max_draft_tokens=self.speculate,
            step_seconds=self.step_seconds,
        )

    def _num_blocks(self, config: CacheConfig, context: int, capacity: int, gpu: bool) -> int:
        if self.kv_cache_tokens:
            flag = "--kv-cache-tokens"
            blocks = config.blocks_for(self.kv_cache_tokens) * len(config.base_groups)
        else:
            # The prefix cache fills whatever it is given, so leave most of a host's memory free.
            per_request = config.max_blocks(context)
            useful = per_request * self.max_concurrent_requests
            wanted = capacity if gpu else min(useful, capacity // 4)
            flag, blocks = "--max-total-tokens", max(per_request, wanted)
            if not self.max_total_tokens:
                blocks = max(len(config.base_groups), min(blocks, capacity))
        if blocks > capacity:
            fix = f"lower {flag}" if capacity else "choose a smaller model"
            raise StartupError(
                f"the KV cache needs {_tokens_held(config, blocks)} tokens, but free memory holds "
                f"only {_tokens_held(config, capacity)}; {fix} or free some memory"
            )
        return blocks


def _check_context(flag: str, tokens: int, info: pb.ShardInfo) -> None:
    if tokens > info.context_length:
        raise StartupError(
            f"{flag} is {tokens}, but the model's context is {info.context_length} tokens; lower it"
        )


def _less_image_cache(shards: Sequence[pb.ShardInfo], tokens: int) -> list[pb.ShardInfo]:
    """The shards as they will be once they have allocated the cache of encoded images."""
    copies = [copy.copy(info) for info in shards]
    for info in copies:
        info.cache_bytes = max(0, info.cache_bytes - tokens * info.image_token_bytes)
    return copies


def _tokens_held(config: CacheConfig, blocks: int) -> int:
    """How many tokens the blocks would hold if every layer kept every token."""
    return blocks // len(config.base_groups) * config.block_size


def _longest(config: CacheConfig, blocks: int, max_length: int, scaling_pass: bool = False) -> int:
    """The longest sequence, up to `max_length`, that fits in these blocks."""
    lengths = range(1, max_length + 1)
    return bisect_right(lengths, blocks, key=lambda length: config.max_blocks(length, scaling_pass))
