"""What the scheduler knows about one reply."""

from collections import abc
from typing import Any

from shardline_router.core.tenants import DEFAULT_TENANT
from shardline_router.kv_cache.sequence_cache import SequenceCache
from shardline_router.scheduling.ngrams import NgramProposer
from shardline_router.scheduling.residency import SizedAdapter


class Sequence:
    """A prompt and the tokens generated after it.

    All that the shards hold for it can be computed again from `tokens`. So a sequence that loses
    its slot, to a preemption or a crash, can continue in any scheduler.
    """

    def __init__(
        self, prompt: list[int], max_new_tokens: int, score_prompt: bool = False, owner: Any = None
    ) -> None:
        self.owner = owner  # a SequenceOwner: in the server, its Generation
        self.tokens = list(prompt)  # the prompt, and the tokens that step results have confirmed
        self.prompt_length = len(prompt)
        self.max_length = len(prompt) + max_new_tokens
        # The first position that still needs an output: a score in the prompt, or a token after it.
        self.next_output_position = 1 if score_prompt else len(prompt)
        self.logprobs_per_output = 1
        self.priority = 0  # the lowest goes first; a scheduler lowers it for a while if it starves
        self.tenant = DEFAULT_TENANT
        self.adapters: abc.Sequence[SizedAdapter] = ()

        self.cache = SequenceCache(self.tokens, len(prompt), max_shared_tokens=self.max_length)
        self.initial_hit_tokens: int | None = None  # its prefix hit when it was first admitted

        self.has_grammar = False
        # The last position that a step may sample. A slow grammar raises it one mask at a time.
        self.sample_limit = self.max_length

        self.may_draft = True
        self.ngrams: NgramProposer | None = None  # made when it first might draft
        self.num_accepted_tokens = 0  # draft tokens that became part of the reply

        self.slot: int | None = None  # None while it waits
        self.num_computed_tokens = 0  # counts the steps in flight too
        self.num_output_placeholders = 0  # tokens that the steps in flight will sample
        self.last_step = 0  # the number of the last step with a chunk of it, while it has a slot
        self.epoch = 0  # grows when it loses its slot, which voids its chunks in flight

        # Shard crashes while this sequence ran. Reset once it passes the position of the last.
        self.num_crashes = 0
        self.crash_position = 0

    @property
    def num_tokens(self) -> int:
        return len(self.tokens) + self.num_output_placeholders

    @property
    def first_logits_position(self) -> int:
        """The first token whose logits are still needed. They give the output for the position
        after it. The cache holds no logits, so a prefix hit must end before this token."""
        return self.next_output_position - 1

    @property
    def awaits_mask(self) -> bool:
        return self.num_tokens > self.sample_limit

    @property
    def has_work(self) -> bool:
        """Whether a step could give it a chunk. The last token of a reply is never computed."""
        return self.num_tokens < self.max_length and not self.awaits_mask

    @property
    def is_decoding(self) -> bool:
        """Whether each step gives it a new token, unlike a prefill or a recomputation."""
        num_tokens = self.num_tokens
        return (
            self.prompt_length < num_tokens < self.max_length
            and num_tokens - self.num_computed_tokens <= 1
        )

    @property
    def is_suspect(self) -> bool:
        """Whether it must run alone, to find out if it is what crashes the shards."""
        return self.num_crashes >= 2
