"""One reply's life in the router, from its processed input to its last event."""

import secrets
from typing import NamedTuple

from shardline_router.adapters.adapter_set import AdapterSet, scalings_frozen_at
from shardline_router.core.errors import RequestError, internal_error
from shardline_router.core.reply import Finish, Token
from shardline_router.core.request import Request
from shardline_router.core.tiles import TileSpan
from shardline_router.generation.job import Job
from shardline_router.generation.output_format import OutputFormat
from shardline_router.generation.output_processor import OutputProcessor
from shardline_router.grammar.matcher import Grammar, GrammarMatcher
from shardline_router.grammar.token_filter import ThinkingBudget, TokenBans, TokenFilter
from shardline_router.scheduling.sequence import Sequence
from shardline_router.telemetry.timeline import Timeline
from shardline_router.text.tokenizer import Tokenizer


class ProcessedInput(NamedTuple):
    """One input, tokenized and checked. All of its choices share it."""

    prompt: list[int]
    salt: bytes  # for the block hashes
    block_hashes: list[bytes]  # of the prompt's full blocks
    max_new_tokens: int
    adapter_set: AdapterSet
    output_format: OutputFormat
    grammar: Grammar | None
    bans: TokenBans | None = None
    thinking_budget: ThinkingBudget | None = None
    tiles: tuple[TileSpan, ...] = ()
    tiles_see_ahead: bool = False
    fingerprint: str = ""  # of the model and the prompt, if the request is resumable
    replayed: "ReplyState | None" = None  # A choice that is resumed has a copy, with this set.


class ReplyState:
    """All that follows one reply token by token in the router."""

    def __init__(
        self, request: Request, choice: int, processed: ProcessedInput, tokenizer: Tokenizer
    ) -> None:
        grammar, bans, budget = processed.grammar, processed.bans, processed.thinking_budget
        self.seed = secrets.randbits(63) if request.seed is None else request.seed % 2**64
        self.finish: Finish | None = None  # set if a replay reaches the reply's end
        self.output = OutputProcessor(
            request,
            choice,
            processed.prompt,
            processed.max_new_tokens,
            processed.output_format,
            tokenizer,
            bool(grammar),
            # With the prompt in it, the turns of a chat get different ids from one seed.
            f"{processed.fingerprint} {self.seed} {choice}" if request.resumable else None,
        )
        self.matcher: GrammarMatcher | None = None
        if grammar or bans or budget:
            start = len(processed.prompt)
            filter = TokenFilter(bans, budget, tokenizer, start) if bans or budget else None
            self.matcher = GrammarMatcher(
                grammar or Grammar(None), start, start + request.min_tokens, filter
            )


class Generation:
    """Joins a `Sequence`, which the scheduler advances, to an `OutputProcessor`, whose events go
    to the job. It adds itself to the job's generations, and outlives any replica that it runs on.

    One that resumes a finished reply has `ended` from the start, and must not be submitted.
    """

    def __init__(
        self,
        job: Job,
        request: Request,
        processed: ProcessedInput,
        tokenizer: Tokenizer,
        timeline: Timeline,
    ) -> None:
        prompt, choice = processed.prompt, len(job.generations)
        self.job, self.request, self.timeline = job, request, timeline
        self.max_new_tokens, self.adapter_set = processed.max_new_tokens, processed.adapter_set
        # Whether it has the same prompt as the job's previous generation.
        self.sibling = bool(job.generations) and job.generations[-1].request.input is request.input
        state = processed.replayed or ReplyState(request, choice, processed, tokenizer)
        self.seed, self.output, self.matcher = state.seed, state.output, state.matcher
        self.fingerprint, self.num_replayed_tokens = processed.fingerprint, state.output.num_tokens

        sequence = new_sequence(self, request, prompt, self.max_new_tokens, self.adapter_set)
        self.sequence, cache = sequence, sequence.cache
        sequence.tenant = tenant = timeline.tenant
        sequence.priority = tenant.allowed_priority(sequence.priority)
        sequence.has_grammar = bool(self.matcher)
        cache.salt, cache.block_hashes = processed.salt, list(processed.block_hashes)
        cache.tiles, cache.tiles_see_ahead = processed.tiles, processed.tiles_see_ahead
        if request.received and request.received.token_ids:
            # From here on, it is like a sequence that was preempted.
            sequence.tokens += request.received.token_ids
            sequence.next_output_position = len(sequence.tokens)

        self.ended = False
        self.finish = state.finish  # stays None if it fails or is cancelled
        job.generations.append(self)
        if self.finish:
            job.num_finished_earlier += 1
            self.end()

    @property
    def tokens(self) -> list[int]:
        return self.sequence.tokens

    @property
    def prompt_length(self) -> int:
        return self.sequence.prompt_length

    @property
    def cached_tokens(self) -> int | None:
        hit = self.sequence.initial_hit_tokens  # may reach into the tokens of a resumed reply
        return hit and min(hit, self.prompt_length)

    @property
    def completion_tokens(self) -> int:
        return self.output.num_tokens

    @property
    def reasoning_tokens(self) -> int:
        return self.output.num_reasoning_tokens

    @property
    def accepted_tokens(self) -> int:
        return self.sequence.num_accepted_tokens

    @property
    def stop_ids(self) -> frozenset[int]:
        return self.output.stop_ids

    @property
    def traced(self) -> bool:
        return self.timeline.traced

    def receive(self, position: int, token: Token) -> None:
        """Takes the output for `position`. It never raises, so that a bug in the detokenizer or
        in a parser fails only this call."""
        try:
            if position < self.sequence.prompt_length:
                self.output.add_prompt_score(token)
                return
            event = self.output.process(token)
            self.timeline.token(event.finish is not None)
            if event.finish:
                self.finish = event.finish
                self.end()
            self.job.put(event)
        except Exception as error:
            self.fail(internal_error(error))

    def fail(self, error: RequestError) -> None:
        """Fails the whole call, with its other generations."""
        self.job.fail(error)

    def end(self) -> None:
        """Marks it as ended. The caller takes its sequence out of the scheduler."""
        self.ended = True
        self.timeline.end()


def new_sequence(
    owner: object, request: Request, prompt: list[int], max_new_tokens: int, adapter_set: AdapterSet
) -> Sequence:
    # With max_new_tokens 0, one token is sampled and dropped. That avoids another kind of step.
    sequence = Sequence(prompt, max(max_new_tokens, 1), request.prompt_logprobs, owner)
    sequence.priority, sequence.adapters = request.priority, adapter_set.adapters
    sequence.logprobs_per_output = 1 + request.top_logprobs
    if adapter_set.xlora:
        sequence.cache.scaling_pass = True
        # The sequence must compute that position itself, to have the scalings that it reuses.
        sequence.cache.max_shared_tokens = scalings_frozen_at(request, len(prompt))
    return sequence
