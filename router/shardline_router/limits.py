"""Every limit on a request. docs/api.md lists them for users."""

from dataclasses import dataclass

from shardline_proto import shard_pb2 as pb
from shardline_router.errors import StartupError

MAX_REQUEST_BYTES = 4 << 20
MAX_STOPS = 32
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKEN_IDS = 256
MAX_LOGIT_BIASES = 1024
MAX_TOP_LOGPROBS = 20
MAX_MESSAGES = 4096
MAX_TEMPERATURE = 1000.0


@dataclass(frozen=True)
class Limits:
    max_input_tokens: int
    max_total_tokens: int
    max_batch_prefill_tokens: int
    max_concurrent_requests: int
    blocks: int
    block_size: int

    @property
    def kv_cache_tokens(self) -> int:
        return self.blocks * self.block_size

    @property
    def seats(self) -> int:
        return min(self.max_concurrent_requests, self.max_batch_prefill_tokens)

    def misfit(self, info: pb.ShardInfo) -> str | None:
        """Why a shard cannot hold these limits."""
        if info.block_capacity < self.blocks:
            return (
                f"its memory holds {info.block_capacity * info.block_size} tokens of KV cache, not "
                f"{self.kv_cache_tokens}; lower --kv-cache-tokens"
            )
        if info.gpu and (
            self.max_batch_prefill_tokens > info.step_tokens or self.seats > info.seats
        ):
            return (
                f"it measured its memory for steps of {info.step_tokens} tokens and "
                f"{info.seats} requests; "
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

    def resolve(self, info: pb.ShardInfo, block_capacity: int) -> Limits:
        """Fills in what was left open, from the model's context and the shards' memory."""
        context, block_size = info.context_length, info.block_size
        total = self.max_total_tokens or context
        if total > context:
            raise StartupError(
                f"--max-total-tokens is {total}, but the model's context is {context} "
                "tokens; lower it"
            )
        per_request = -(-total // block_size)
        if self.kv_cache_tokens:
            flag, blocks = "--kv-cache-tokens", -(-self.kv_cache_tokens // block_size)
        else:
            # The prefix cache fills whatever it is given, so leave most of a host's memory free.
            useful = per_request * self.max_concurrent_requests
            wanted = block_capacity if info.gpu else min(useful, block_capacity // 4)
            flag, blocks = "--max-total-tokens", max(per_request, wanted)
            if not self.max_total_tokens:
                blocks = max(1, min(blocks, block_capacity))
        if blocks > block_capacity:
            fix = f"lower {flag}" if block_capacity else "choose a smaller model"
            raise StartupError(
                f"the KV cache needs {blocks * block_size} tokens, but free memory holds only "
                f"{block_capacity * block_size}; {fix} or free some memory"
            )
        total = self.max_total_tokens or min(total, blocks * block_size)
        if self.max_input_tokens and self.max_input_tokens >= total:
            raise StartupError(
                f"--max-input-tokens is {self.max_input_tokens}, but must be below "
                f"--max-total-tokens, which is {total}"
            )
        return Limits(
            self.max_input_tokens or total - 1,
            total,
            self.max_batch_prefill_tokens or info.step_tokens,
            self.max_concurrent_requests,
            blocks,
            block_size,
        )
