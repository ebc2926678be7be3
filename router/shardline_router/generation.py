"""One request's life in the router, from a shard's outputs to the events that an API sends."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable

from shardline_router.adapters.mix import Mix, frozen_at
from shardline_router.errors import RequestError
from shardline_router.request import Event, Finish, Gap, Request, Token
from shardline_router.scheduling.sequence import Sequence
from shardline_router.text.detokenizer import Detokenizer
from shardline_router.text.stops import StopStrings
from shardline_router.text.tokenizer import Tokenizer


class Job:
    """The generations of one API call. Events queue here, so a slow reader holds nobody up."""

    def __init__(self, withdraw: Callable[["Generation"], None]) -> None:
        self.generations: list[Generation] = []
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
                generation.ended = True
                self._withdraw(generation)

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


class Generation(Sequence):
    def __init__(
        self,
        job: Job,
        request: Request,
        prompt: list[int],
        budget: int,
        tokenizer: Tokenizer,
        mix: Mix,
    ) -> None:
        # With a budget of 0 the one token is dropped; that is simpler than another kind of step.
        super().__init__(prompt, max(budget, 1), request.prompt_logprobs)
        self.job, self.request, self.choice = job, request, len(job.generations)
        self.mix, self.adapters, self.salt, self.passes = mix, mix.adapters, mix.salt, mix.passes
        if mix.gated:
            self.private_from = frozen_at(request, len(prompt))
        self.seed = secrets.randbits(63) if request.seed is None else request.seed % 2**64
        ends = tokenizer.eos_ids
        if isinstance(request.input, Gap) and tokenizer.infill:
            ends |= tokenizer.infill.ends
        self.eos_ids = frozenset() if request.ignore_eos else ends
        self.stop_ids = self.eos_ids.union(request.stop_token_ids)
        self.completion_tokens = 0
        self.ended = False
        self._budget = budget
        self._scores = [Token(prompt[0])] if request.prompt_logprobs else []
        self._detokenizer = Detokenizer(tokenizer, prompt, request.skip_special_tokens)
        self._stops = StopStrings(request.stop, request.include_stop)
        self._offset = 0
        job.generations.append(self)

    def receive(self, position: int, token: Token) -> None:
        if position < self.prompt_length:
            self._scores.append(token)
            return
        offset = self._offset
        text, finish = self._advance(token.id) if self._budget else ("", Finish.LENGTH)
        scores, self._scores = self._scores, []
        self.ended = finish is not None
        self.job.put(
            Event(self.choice, text, token if self._budget else None, offset, scores, finish)
        )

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
        if not finish and self.completion_tokens == self._budget:
            finish = Finish.LENGTH
        return (text + self._stops.flush() if finish else text), finish
