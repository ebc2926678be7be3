"""The memory that all open calls share (--request-memory).

A call takes what a piece of work will need before it starts that work, and is refused if that does
not fit. Only a reply grows without asking. Parts of the budget are kept back, so that large calls
cannot crowd out small ones, and new calls cannot crowd out replies that are under way.
"""

import asyncio
import contextlib
import gc
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import TypeVar

from shardline_router.core.errors import ErrorKind, RequestError
from shardline_router.runtime import memory
from shardline_router.runtime.workers import Workers

T = TypeVar("T")

_SMALL_CALL_BYTES = 1 << 20
# The fractions of the budget that may be in use once a call has taken what it asked for.
_LARGE_CALLS_UP_TO, _SMALL_CALLS_UP_TO = 0.7, 0.85
_ANONYMOUS_FRACTION = 0.15  # for all callers without the key together
_REPLY_FRACTION = 1 / 3
_GARBAGE_FRACTION = 1 / 8
_HELD = attrgetter("held")


class MemoryBudget:
    def __init__(self, capacity: int) -> None:
        self.capacity, self.used, self.used_anonymously = capacity, 0, 0
        self.max_reply_bytes = int(capacity * _REPLY_FRACTION)
        self.allowances: set[Allowance] = set()
        self.workers = Workers()
        self._garbage = 0  # bytes that ended calls held, since the last collection

    @contextlib.contextmanager
    def allowance(
        self, interrupt: Callable[[RequestError], None], anonymous: bool = False
    ) -> Iterator["Allowance"]:
        """For one call. `interrupt` must make the call end soon, with the given error."""
        allowance = Allowance(self, interrupt, anonymous)
        self.allowances.add(allowance)
        try:
            yield allowance
        finally:
            self.close(allowance)

    def close(self, allowance: "Allowance") -> None:
        threshold = self.capacity * _GARBAGE_FRACTION
        if self._garbage <= threshold < self._garbage + allowance.held:
            asyncio.get_running_loop().call_later(0.05, self._collect_garbage)  # once it unwinds
        self._garbage += allowance.held
        allowance.release(allowance.held)
        self.allowances.discard(allowance)

    def make_room(self, asker: "Allowance", size: int) -> None:
        """Raises unless `asker` may have `size` more bytes."""
        wanted = asker.held + size
        fraction = _ANONYMOUS_FRACTION if asker.anonymous else _LARGE_CALLS_UP_TO
        if wanted > (limit := self.capacity * fraction):
            whose = "a call without the API key" if asker.anonymous else "one call"
            raise RequestError(
                ErrorKind.TOO_LARGE,
                f"the request needs {wanted >> 20} MiB or more of the server's memory, and {whose} "
                f"may have {int(limit) >> 20} (--request-memory); send less in one request",
            )
        if asker.anonymous and self.used_anonymously + size > limit:
            raise _full()
        small = wanted <= _SMALL_CALL_BYTES and not asker.anonymous
        while self.used + size > self.capacity * (
            _SMALL_CALLS_UP_TO if small else _LARGE_CALLS_UP_TO
        ):
            largest = self._largest_waiting_for_client()
            if not (small and largest and largest.held > wanted):
                raise _full()
            largest.interrupt(_full())

    def shed(self) -> None:
        """Ends calls until the rest fit: first a large one that waits for its client."""
        while self.used > self.capacity:
            victim = self._largest_waiting_for_client()
            if not victim or victim.held <= _SMALL_CALL_BYTES:
                victim = max(self.allowances, key=_HELD)
            victim.interrupt(_full())

    def _largest_waiting_for_client(self) -> "Allowance | None":
        waiting = (each for each in self.allowances if each.receiving or each.sending)
        return max(waiting, key=_HELD, default=None)

    def _collect_garbage(self) -> None:
        """A call's objects refer to each other, and Python collects by their number, not size."""
        self._garbage = 0
        gc.collect()
        asyncio.get_running_loop().run_in_executor(None, memory.return_freed_memory)


class Allowance:
    """One call's part of the budget, in estimated bytes, and its way to the worker threads."""

    def __init__(
        self, budget: MemoryBudget, interrupt: Callable[[RequestError], None], anonymous: bool
    ) -> None:
        self.budget, self._interrupt = budget, interrupt
        self.anonymous = anonymous  # the server has a key, and this caller did not send it
        self.held = 0
        self.receiving = self.sending = False  # true while it waits for its client to do that

    def take(self, size: int) -> None:
        """For work that has not begun. If there is no room it raises, and the call must end."""
        try:
            self.budget.make_room(self, size)
        except RequestError:
            # Now, or calls that ask together would all be refused for each other's sake.
            self.budget.close(self)
            raise
        self.grow(size)

    def grow(self, size: int) -> None:
        """For memory that is in use already. To make room, any call may be interrupted."""
        budget = self.budget
        if self in budget.allowances:
            self.release(-size)
            if budget.used > budget.capacity:
                budget.shed()

    def release(self, size: int) -> None:
        size = min(size, self.held)
        self.held -= size
        self.budget.used -= size
        if self.anonymous:
            self.budget.used_anonymously -= size

    def interrupt(self, error: RequestError) -> None:
        if self in self.budget.allowances:
            self.budget.close(self)
            self._interrupt(error)

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """Runs work on about `size` characters or tokens, where it holds up no smaller work."""
        return await self.budget.workers.run(size, work, self.anonymous)


def _full() -> RequestError:
    return RequestError(
        ErrorKind.OVERLOADED,
        "the server's memory for requests is full (--request-memory); try again shortly",
    )
