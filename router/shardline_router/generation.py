"""One request's life in the router, from a shard's outputs to the events that an API sends."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from shardline_router.adapters.mix import Mix, frozen_at
from shardline_router.errors import RequestError, internal_error
from shardline_router.grammar.guide import Grammar, Guide
from shardline_router.request import Event, Finish, Gap, Request, Token
from shardline_router.scheduling.sequence import Sequence
from shardline_router.shape import Shape
from shardline_router.telemetry.timeline import Timeline
from shardline_router.text.detokenizer import Detokenizer
from shardline_router.text.stops import StopStrings
from shardline_router.text.tokenizer import Tokenizer
from shardline_router.turns import Turns


class Job:
    """The generations of one API call. Events queue here, so a slow reader holds nobody up."""

    def __init__(self, withdraw: Callable[["Generation"], None], turns: Turns) -> None:
        self.generations: list[Generation] = []
        self._withdraw, self._turns = withdraw, turns
        self._events: list[Event] = []
        self._error: RequestError | None = None
        self._finished = 0
        self._reader: asyncio.Future[None] | None = None  # while it waits

    def put(self, event: Event) -> None:
        self._events.append(event)
        if event.finish:
            self._finished += 1
        self._wake()

    def fail(self, error: RequestError) -> None:
        self._error = error
        self._wake()
        self.cancel()

    def _wake(self) -> None:
        if self._reader:
            self._turns.wake(self._reader)
            self._reader = None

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
        loop = asyncio.get_running_loop()
        while self._events or self._finished < len(self.generations):
            if self._events:
                events, self._events = self._events, []
                yield events
            elif self._error:
                raise self._error
            else:
                self._reader = loop.create_future()
                await self._reader


class Start(NamedTuple):
    """What the choices for one input share."""

    prompt: list[int]
    budget: int
    mix: Mix
    shape: Shape
    grammar: Grammar | None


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
        earliest_end = len(prompt) + request.min_tokens
        self.guide = Guide(grammar, len(prompt), earliest_end) if grammar else None
        self._splitter = shape.splitter()
        self._scores = [Token(prompt[0])] if request.prompt_logprobs else []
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
            self._scores.append(token)
            return
        offset = self._offset
        text, finish = self._advance(token.id) if self.budget else ("", Finish.LENGTH)
        event = Event(self.choice, text, token if self.budget else None, offset, (), finish)
        if self._splitter:
            event.text, event.reasoning, event.calls = self._splitter.push(text, finish is not None)
            if finish is Finish.EOS and self._splitter.called:
                event.finish = Finish.TOOL_CALLS
        if self._scores:
            event.prompt, self._scores = self._scores, []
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
