from collections import abc

from shardline_router.scheduling.ngrams import Ngrams
from shardline_router.scheduling.residency import Sized


class Sequence:
    """A prompt and what followed it. All but `tokens` can be thrown away and computed again."""

    def __init__(self, prompt: list[int], max_new_tokens: int, score_prompt: bool = False) -> None:
        self.tokens = list(prompt)  # confirmed by a step's result
        self.prompt_length = len(prompt)
        self.max_length = len(prompt) + max_new_tokens
        # The first position whose logits are still needed: to score it, or to sample it.
        self.next_output = 1 if score_prompt else len(prompt)
        self.output_size = 1  # logprobs in each output
        self.cached_tokens: int | None = None  # found in the prefix cache when first admitted
        self.keys: list[bytes] = []  # of its full blocks

        self.priority = 0  # the lowest goes first
        self.adapters: abc.Sequence[Sized] = ()
        self.salt = b""  # whatever else than its tokens decides what its blocks hold
        self.passes = 1
        # Its tokens from this one on are computed by itself, and for itself alone.
        self.private_from = self.max_length

        # The last position that a step may sample. A slow grammar raises it one mask at a time.
        self.sample_limit = self.max_length

        self.may_draft = True
        self.ngrams: Ngrams | None = None  # from when it first might draft
        self.accepted = 0  # drafted tokens that are part of its reply

        # Only while it runs:
        self.slot: int | None = None
        self.tables: list[list[int]] = []  # its blocks, for each group of layers
        self.num_cached_blocks = 0  # blocks offered to the prefix cache
        self.num_computed_tokens = 0  # tokens whose KV a step, perhaps still in flight, provides
        self.num_output_placeholders = 0  # tokens that steps in flight will sample
        self.epoch = 0  # grows when it loses its slot, which voids the steps in flight

        # Crashes that it was being computed in, since it last got past one's position.
        self.strikes = 0
        self.struck_at = 0

    @property
    def num_tokens(self) -> int:
        return len(self.tokens) + self.num_output_placeholders

    @property
    def awaits_mask(self) -> bool:
        return self.num_tokens > self.sample_limit

    @property
    def streaming(self) -> bool:
        """Whether every step gives it a token: not its prompt's, nor one that it had before."""
        known = self.num_tokens
        return (
            self.prompt_length < known < self.max_length and known - self.num_computed_tokens <= 1
        )

    @property
    def suspect(self) -> bool:
        """Whether it has to run alone, to show that it is not what kills shards."""
        return self.strikes >= 2
