"""Every limit on a request. docs/api.md lists them for users."""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class LimitFlags:
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_batch_prefill_tokens: int = 256
    max_concurrent_requests: int = 128
    kv_cache_tokens: int | None = None

    def resolve(self, context: int, block_size: int, block_capacity: int) -> Limits:
        """Fills in what was left open, from the model's context and the shards' memory."""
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
            # The prefix cache fills whatever it is given, so leave most memory to the machine.
            useful = per_request * self.max_concurrent_requests
            flag, blocks = "--max-total-tokens", max(per_request, min(useful, block_capacity // 4))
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
            self.max_batch_prefill_tokens,
            self.max_concurrent_requests,
            blocks,
            block_size,
        )
