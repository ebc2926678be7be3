"""One request's life in the router, from a shard's outputs to the events that an API sends."""

import secrets
from typing import NamedTuple

from shardline_router.adapters.adapter_set import AdapterSet, scalings_frozen_at
from shardline_router.core.errors import internal_error
from shardline_router.core.request import Event, Finish, InfillPrompt, Request, Token
from shardline_router.generation.job import Job
from shardline_router.generation.output_format import OutputFormat
from shardline_router.generation.packed import TokenList
from shardline_router.grammar.matcher import Grammar, GrammarMatcher
from shardline_router.scheduling.sequence import Sequence
from shardline_router.telemetry.timeline import Timeline
from shardline_router.text.detokenizer import Detokenizer
from shardline_router.text.stops import StopStrings
from shardline_router.text.tokenizer import Tokenizer

# A listed token is some JSON, its text, and in a chat each of its bytes as a number.
_BYTES_PER_LISTED_TOKEN, _BYTES_PER_TOKEN_BYTE = 70, 5


class ProcessedInput(NamedTuple):
    """What the choices for one input share."""

    prompt: list[int]
    salt: bytes
    block_keys: list[bytes]  # of the prompt, for the prefix cache
    budget: int
    mix: AdapterSet
    shape: OutputFormat
    grammar: Grammar | None


class Generation(Sequence):
    def __init__(
        self,
        job: Job,
        request: Request,
        start: ProcessedInput,
        tokenizer: Tokenizer,
        timeline: Timeline,
    ) -> None:
        prompt, salt, block_keys, budget, mix, shape, grammar = start
        # With a budget of 0 the one token is dropped; that is simpler than another kind of step.
        super().__init__(prompt, max(budget, 1), request.prompt_logprobs)
        self.job, self.request, self.choice = job, request, len(job.generations)
        self.timeline, self.priority = timeline, request.priority
        self.output_size = 1 + request.top_logprobs
        # Whether it has the prompt of the choice before it.
        self.sibling = bool(job.generations) and job.generations[-1].request.input is request.input
        self.adapter_set, self.adapters, self.passes = mix, mix.adapters, mix.passes
        self.salt, self.keys, self._tokenizer = salt, list(block_keys), tokenizer
        if mix.gated:
            self.private_from = scalings_frozen_at(request, len(prompt))
        self.seed = secrets.randbits(63) if request.seed is None else request.seed % 2**64
        ends = tokenizer.eos_ids | shape.ends
        if isinstance(request.input, InfillPrompt) and tokenizer.infill:
            ends |= tokenizer.infill.ends
        self.eos_ids = frozenset() if request.ignore_eos and not grammar else ends
        self.stop_ids = self.eos_ids.union(request.stop_token_ids)
        self.completion_tokens = 0
        self.ended, self.budget = False, budget
        self.finish: Finish | None = None
        earliest_end = len(prompt) + request.min_tokens
        self.matcher = GrammarMatcher(grammar, len(prompt), earliest_end) if grammar else None
        self._splitter = shape.splitter()
        self._scores: TokenList | None = None  # of the prompt, until the first event takes them
        if request.prompt_logprobs:
            self._scores = TokenList()
            self._scores.append(Token(prompt[0]))
        self._detokenizer = Detokenizer(tokenizer, prompt, request.skip_special_tokens, shape.marks)
        if grammar:  # which starts at a whole character, wherever the prompt ends
            self._detokenizer.drop_partial_character()
        self._stops = StopStrings(request.stop, request.include_stop)
        self._offset = 0
        job.generations.append(self)

    def receive(self, position: int, token: Token) -> None:
        """Never raises: a bug in the detokenizer or a parser fails only this call."""
        try:
            self._receive(position, token)
        except Exception as error:
            self.job.fail(internal_error(error))

    def _receive(self, position: int, token: Token) -> None:
        if position < self.prompt_length:
            assert self._scores is not None
            self._scores.append(token)
            return
        offset = self._offset
        text, finish = self._advance(token.id) if self.budget else ("", Finish.LENGTH)
        event = Event(self.choice, text, token if self.budget else None, offset, (), finish)
        if self._splitter:
            event.text, event.reasoning, event.calls = self._splitter.push(text, finish is not None)
            if finish is Finish.EOS and self._splitter.called:
                event.finish = Finish.TOOL_CALLS
        event.size, token_bytes = token.size, len(text)
        if token.top:
            token_bytes += sum([len(self._tokenizer.token_bytes(id)) for id, _ in token.top])
        event.rendered_bytes = (
            _BYTES_PER_LISTED_TOKEN * event.size + _BYTES_PER_TOKEN_BYTE * token_bytes
        )
        if self._scores is not None:
            event.prompt, self._scores = self._scores, None
            event.size *= 1 + self.prompt_length
        self.timeline.token(finish is not None)
        if finish:
            self.finish = event.finish
            self.end()
        self.job.put(event)

    def end(self) -> None:
        self.ended = True
        self.timeline.end()

    def _advance(self, id: int) -> tuple[str, Finish | None]:
        self.completion_tokens += 1
        finish = None
        if id in self.stop_ids:
            finish = Finish.EOS if id in self.eos_ids else Finish.STOP
        text = "" if finish and not self.request.include_stop else self._detokenizer.push(id)
        self._offset += len(text)
        if self.request.stop and self.completion_tokens >= self.request.min_tokens:
            text, stopped = self._stops.push(text)
            finish = Finish.STOP if stopped else finish
        if not finish and self.completion_tokens == self.budget:
            finish = Finish.LENGTH
        return (text + self._stops.flush() if finish else text), finish
