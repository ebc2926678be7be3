"""One API call's generations, and the events that wait to be sent for them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TYPE_CHECKING

from shardline_router.core.errors import ErrorKind, RequestError
from shardline_router.core.request import Event
from shardline_router.generation.packed import EventList
from shardline_router.runtime.budget import Allowance
from shardline_router.runtime.stream_waker import StreamWaker

if TYPE_CHECKING:
    from shardline_router.generation.generation import Generation

_BYTES_KEPT_PER_TOKEN = 100  # by its sequence, even after it has been sent


class Job:
    """Events queue here, so a slow reader holds nobody up. They count against the call's
    allowance until they have been sent."""

    def __init__(
        self, withdraw: Callable[["Generation"], None], turns: StreamWaker, allowance: Allowance
    ) -> None:
        self.generations: list[Generation] = []
        self.allowance = allowance
        self.size = 0  # of all its events so far
        self._withdraw, self._turns = withdraw, turns
        self._events = EventList()
        self._unsent_bytes = 0
        self._error: RequestError | None = None
        self._finished = 0
        self._reader: asyncio.Future[None] | None = None  # while it waits

    def put(self, event: Event) -> None:
        self._events.append(event)
        if event.finish:
            self._finished += 1
        self._wake()
        self.size += event.size
        self._unsent_bytes += event.rendered_bytes
        self.allowance.grow(event.rendered_bytes + _BYTES_KEPT_PER_TOKEN)
        if self._unsent_bytes > (limit := self.allowance.budget.max_reply_bytes):
            reason = (
                f"the unsent reply passed {limit >> 20} MiB, a third of --request-memory; ask for "
                "fewer choices, tokens or logprobs, or stream it and read it as it comes"
            )
            self.allowance.interrupt(RequestError(ErrorKind.TOO_LARGE, reason))

    def fail(self, error: RequestError) -> None:
        """The reader gets the error after the events that are queued."""
        self._error = error
        self._wake()
        self.cancel()

    def cancel(self) -> None:
        for generation in self.generations:
            if not generation.ended:
                generation.end()
                self._withdraw(generation)

    async def replies(self) -> list[Sequence[Event]]:
        """All of each generation's events."""
        replies = [EventList() for _ in self.generations]
        while await self._wait():
            for event in self._events.pop_batch():
                replies[event.choice].append(event)
        return list(replies)

    async def batches(self) -> AsyncIterator[list[Event]]:
        """Events as they come, until every generation has finished. Send a batch before asking
        for the next."""
        while await self._wait():
            yield (batch := self._events.pop_batch())
            sent = sum([event.rendered_bytes for event in batch])
            self._unsent_bytes -= sent
            self.allowance.release(sent)

    async def _wait(self) -> bool:
        """For an event. False if none is left to come."""
        while not self._events:
            if self._finished == len(self.generations):
                return False
            if self._error:
                raise self._error
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        return True

    def _wake(self) -> None:
        if self._reader:
            self._turns.wake(self._reader)
            self._reader = None
