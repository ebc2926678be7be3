"""One API call's generations, and the events that wait to be sent for them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NamedTuple, Protocol

from shardline_router.adapters.adapter_set import AdapterSet
from shardline_router.core.errors import ErrorKind, RequestError
from shardline_router.core.reply import Event, Usage
from shardline_router.core.request import Request
from shardline_router.generation.packed import EventList
from shardline_router.runtime.budget import Allowance
from shardline_router.runtime.stream_waker import StreamWaker

BYTES_KEPT_PER_TOKEN = 100  # A sequence keeps its tokens even after they have been sent.


class JobMember(Protocol):
    """What a job reads of a `Generation`, which cannot be imported here because it uses the job."""

    @property
    def request(self) -> Request: ...
    @property
    def seed(self) -> int: ...
    @property
    def fingerprint(self) -> str: ...
    @property
    def tokens(self) -> list[int]: ...
    @property
    def prompt_length(self) -> int: ...
    @property
    def completion_tokens(self) -> int: ...
    @property
    def reasoning_tokens(self) -> int: ...
    @property
    def cached_tokens(self) -> int | None: ...
    @property
    def max_new_tokens(self) -> int: ...
    @property
    def adapter_set(self) -> AdapterSet: ...
    @property
    def ended(self) -> bool: ...
    def end(self) -> None: ...


class ScalingLabels(NamedTuple):
    """Names the axes of a token's X-LoRA scalings, which have one row of experts per module."""

    experts: list[str]
    modules: list[str]


class Job:
    """An API's handle on one call's generations. A `choice` is an index into its requests.

    Generations `put` events, which never blocks, so a slow client delays nobody else. The API is
    the only reader, and uses either `batches` or `replies`. Each choice's events arrive in order,
    and its last one has a finish reason. Events count against the call's allowance until sent.
    """

    def __init__(
        self, withdraw: Callable[[Any], None], waker: StreamWaker, allowance: Allowance
    ) -> None:
        """`withdraw` takes an unfinished generation out of its replica."""
        self.generations: list[JobMember] = []  # Each adds itself. APIs use the methods below.
        self.allowance = allowance
        self.cost = 0  # the sum of `Event.cost` so far
        self._withdraw, self._waker = withdraw, waker
        self._events = EventList()
        self._unsent_bytes = 0
        self._error: RequestError | None = None
        self.num_finished_earlier = 0  # choices that had finished before the call resumed them
        self._finished = 0
        self._reader: asyncio.Future[None] | None = None  # set while the reader waits for an event

    @property
    def requests(self) -> list[Request]:
        return [generation.request for generation in self.generations]

    def prompt_ids(self, choice: int) -> list[int]:
        generation = self.generations[choice]
        return generation.tokens[: generation.prompt_length]

    def seed(self, choice: int) -> int:
        """The request's seed, or the one that was drawn for it."""
        return self.generations[choice].seed

    def fingerprint(self, choice: int) -> str:
        """Stands for the model and the prompt. Only a resumable request has one."""
        return self.generations[choice].fingerprint

    def usage(self, choice: int) -> Usage:
        """The counts so far. They are final once the choice's last event has been read."""
        generation = self.generations[choice]
        received = generation.request.received
        return Usage(
            generation.prompt_length,
            generation.completion_tokens,
            received.cached_tokens if received else generation.cached_tokens or 0,
            generation.reasoning_tokens,
        )

    def reached_max_tokens(self, choice: int) -> bool:
        """True even if the last allowed token was also a stop, unlike `Finish.LENGTH`."""
        generation = self.generations[choice]
        return generation.completion_tokens == generation.max_new_tokens

    def scaling_labels(self) -> ScalingLabels | None:
        """None unless the call asked for an X-LoRA's scalings."""
        first = self.generations[0]
        if not (first.request.scalings and (xlora := first.adapter_set.xlora)):
            return None
        return ScalingLabels(list(xlora.info.experts), list(xlora.info.modules))

    def put(self, event: Event) -> None:
        self._events.append(event)
        if event.finish:
            self._finished += 1
        self._wake()
        self.cost += event.cost
        self._unsent_bytes += event.rendered_bytes
        self.allowance.charge(event.rendered_bytes + BYTES_KEPT_PER_TOKEN)
        if self._unsent_bytes > (limit := self.allowance.budget.max_reply_bytes):
            reason = (
                f"the unsent reply passed {limit >> 20} MiB, a third of --request-memory; ask for "
                "fewer choices, tokens or logprobs, or stream it and read it as it comes"
            )
            self.allowance.interrupt(RequestError(ErrorKind.TOO_LARGE, reason))

    def fail(self, error: RequestError) -> None:
        """Stops every generation. The reader gets the queued events, and then the error."""
        self._error = error
        self._wake()
        self.cancel()

    def cancel(self) -> None:
        """Stops the unfinished generations without telling the reader."""
        for generation in self.generations:
            if not generation.ended:
                generation.end()
                self._withdraw(generation)

    async def replies(self) -> list[Sequence[Event]]:
        """Waits for every choice to finish, and returns each one's events."""
        replies = [EventList() for _ in self.generations]
        while await self._wait():
            for event in self._events.pop_batch():
                replies[event.choice].append(event)
        return list(replies)

    async def batches(self, write_weight: int = 0) -> AsyncIterator[list[Event]]:
        """Yields events as they come, until every choice has finished.

        Asking for the next batch frees the last one's memory, so send it first.

        With a `write_weight`, each batch also waits for its turn in the waker, where it counts as
        that many wakes. On a busy router the batch grows meanwhile.
        """
        while await self._wait():
            if write_weight:
                self._waker.wake(turn := asyncio.get_running_loop().create_future(), write_weight)
                await turn
            yield (batch := self._events.pop_batch())
            sent = sum([event.rendered_bytes for event in batch])
            self._unsent_bytes -= sent
            self.allowance.release(sent)

    async def _wait(self) -> bool:
        """Waits until an event is queued. Returns False if there will be no more."""
        while not self._events:
            if self._finished + self.num_finished_earlier == len(self.generations):
                return False
            if self._error:
                raise self._error
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        return True

    def _wake(self) -> None:
        if self._reader:
            self._waker.wake(self._reader)
            self._reader = None
