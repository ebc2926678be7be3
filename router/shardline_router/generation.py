"""One request's life in the router, from a shard's outputs to the events that an API sends."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from llguidance import LLMatcher

from shardline_router.adapters.mix import Mix, frozen_at
from shardline_router.errors import RequestError
from shardline_router.grammar.guide import Guide
from shardline_router.limits import MASK_SECONDS_SAVED
from shardline_router.request import CallPiece, Event, Finish, Gap, Request, Token
from shardline_router.scheduling.sequence import Sequence
from shardline_router.shape import Shape
from shardline_router.telemetry.timeline import Timeline
from shardline_router.text.detokenizer import Detokenizer
from shardline_router.text.stops import StopStrings
from shardline_router.text.tokenizer import Tokenizer


class Job:
    """The generations of one API call. Events queue here, so a slow reader holds nobody up."""

    def __init__(self, withdraw: Callable[["Generation"], None]) -> None:
        self.generations: list[Generation] = []
        self.mask_seconds = MASK_SECONDS_SAVED  # what it has left
        self._withdraw = withdraw
        self._events: list[Event] = []
        self._error: RequestError | None = None
        self._news = asyncio.Event()

    def put(self, event: Event) -> None:
        self._events.append(event)
        self._news.set()

    def fail(self, error: RequestError) -> None:
        self._error = error
        self._news.set()
        self.cancel()

    def cancel(self) -> None:
        for generation in self.generations:
            if not generation.ended:
                generation.end()
                self._withdraw(generation)

    async def replies(self) -> list[list[Event]]:
        """All of each generation's events."""
        replies: list[list[Event]] = [[] for _ in self.generations]
        async for batch in self.batches():
            for event in batch:
                replies[event.choice].append(event)
        return replies

    async def batches(self) -> AsyncIterator[list[Event]]:
        """Whatever came since the last batch, until every generation has finished."""
        unfinished = len(self.generations)
        while unfinished:
            if self._events:
                events, self._events = self._events, []
                unfinished -= sum(event.finish is not None for event in events)
                yield events
            elif self._error:
                raise self._error
            else:
                self._news.clear()
                await self._news.wait()


class Start(NamedTuple):
    """What the choices for one input share."""

    prompt: list[int]
    budget: int
    mix: Mix
    shape: Shape
    grammar: LLMatcher | None


class Generation(Sequence):
    def __init__(
        self, job: Job, request: Request, start: Start, tokenizer: Tokenizer, timeline: Timeline
    ) -> None:
        prompt, budget, mix, shape, grammar = start
        # With a budget of 0 the one token is dropped; that is simpler than another kind of step.
        super().__init__(prompt, max(budget, 1), request.prompt_logprobs)
        self.job, self.request, self.choice = job, request, len(job.generations)
        self.timeline, self.priority = timeline, request.priority
        # Whether it has the prompt of the choice before it.
        self.sibling = bool(job.generations) and job.generations[-1].request.input is request.input
        self.mix, self.adapters, self.salt, self.passes = mix, mix.adapters, mix.salt, mix.passes
        if mix.gated:
            self.private_from = frozen_at(request, len(prompt))
        self.seed = secrets.randbits(63) if request.seed is None else request.seed % 2**64
        ends = tokenizer.eos_ids | shape.ends
        if isinstance(request.input, Gap) and tokenizer.infill:
            ends |= tokenizer.infill.ends
        self.eos_ids = frozenset() if request.ignore_eos and not grammar else ends
        self.stop_ids = self.eos_ids.union(request.stop_token_ids)
        self.completion_tokens = 0
        self.ended, self.budget = False, budget
        self.finish: Finish | None = None
        self.guide = grammar and Guide(grammar, len(prompt), len(prompt) + request.min_tokens)
        self._splitter = shape.splitter()
        self._scores = [Token(prompt[0])] if request.prompt_logprobs else []
        self._detokenizer = Detokenizer(tokenizer, prompt, request.skip_special_tokens, shape.marks)
        if grammar:  # which starts at a whole character, wherever the prompt ends
            self._detokenizer.drop_partial_character()
        self._stops = StopStrings(request.stop, request.include_stop)
        self._offset = 0
        job.generations.append(self)

    def receive(self, position: int, token: Token) -> None:
        if position < self.prompt_length:
            self._scores.append(token)
            return
        offset = self._offset
        text, finish = self._advance(token.id) if self.budget else ("", Finish.LENGTH)
        reasoning, calls = "", list[CallPiece]()
        if self._splitter:
            text, reasoning, calls = self._splitter.push(text, finish is not None)
            if finish is Finish.EOS and self._splitter.called:
                finish = Finish.TOOL_CALLS
        scores, self._scores = self._scores, []
        self.timeline.token(finish is not None)
        if finish:
            self.finish = finish
            self.end()
        shown = token if self.budget else None
        self.job.put(Event(self.choice, text, shown, offset, scores, finish, reasoning, calls))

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
