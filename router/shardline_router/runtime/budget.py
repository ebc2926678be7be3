"""The memory that all open calls share (--request-memory).

A call reserves an estimate for each stage of its work before it starts that stage, and is refused
if that does not fit. Only generated output is charged after the fact. Part of the budget is held
back, so that large calls cannot crowd out small ones, nor new calls those that are generating, nor
one tenant the others.
"""

import asyncio
import contextlib
import gc
from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import TypeVar

from shardline_router.core.errors import ErrorKind, RequestError
from shardline_router.core.tenants import DEFAULT_TENANT, Tenant
from shardline_router.runtime import memory
from shardline_router.runtime.admission import RefusalPacer, Tickets
from shardline_router.runtime.workers import Workers

T = TypeVar("T")

_SMALL_CALL_BYTES = 1 << 20  # A call that needs more than this is large.
# These are fractions of the capacity. A reservation may raise the total use up to the first two.
_LARGE_CALLS_UP_TO, _SMALL_CALLS_UP_TO = 0.7, 0.85
_ANONYMOUS_FRACTION = 0.15  # for all callers without the API key together
_TENANT_FRACTION = 1 / 32  # A tenant that holds less is never refused for its share.
_REPLY_FRACTION = 1 / 3  # for one call's unsent output
_GARBAGE_FRACTION = 1 / 8  # Once ended calls have held this much, the garbage collector runs.
_HELD = attrgetter("held")


class Account:
    """What one tenant's calls hold, over all models."""

    def __init__(self) -> None:
        self.held = 0  # bytes
        self.tickets, self.refusals = Tickets(), RefusalPacer()


class MemoryBudget:
    """Counts the estimated bytes that calls hold. Use it only from the event loop."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.used, self.used_anonymously = capacity, 0, 0
        self.max_reply_bytes = int(capacity * _REPLY_FRACTION)
        self.allowances: set[Allowance] = set()
        self.accounts: defaultdict[str, Account] = defaultdict(Account)  # by tenant name
        self.workers = Workers()
        self._garbage = 0  # bytes that ended calls held, since the last collection

    @contextlib.contextmanager
    def allowance(
        self, interrupt: Callable[[RequestError], None], anonymous: bool = False
    ) -> Iterator["Allowance"]:
        """Opens one call's allowance. `interrupt` must make the call end soon with the error."""
        allowance = Allowance(self, interrupt, anonymous)
        self.allowances.add(allowance)
        try:
            yield allowance
        finally:
            self.close(allowance)

    def close(self, allowance: "Allowance") -> None:
        """Frees all that the call holds. Closing twice is harmless."""
        threshold = self.capacity * _GARBAGE_FRACTION
        if self._garbage <= threshold < self._garbage + allowance.held:
            # The delay lets the call's stack unwind first.
            asyncio.get_running_loop().call_later(0.05, self._collect_garbage)
        self._garbage += allowance.held
        allowance.release(allowance.held)
        self.allowances.discard(allowance)
        while allowance.on_close:
            allowance.on_close.pop()()

    def ensure_available(self, allowance: "Allowance", size: int) -> None:
        """Raises `RequestError` unless the call may have `size` more bytes.

        To fit a small call, this interrupts larger ones that are waiting for their clients.
        """
        wanted = allowance.held + size
        fraction = _ANONYMOUS_FRACTION if allowance.anonymous else _LARGE_CALLS_UP_TO
        if wanted > (limit := self.capacity * fraction):
            whose = "a call without the API key" if allowance.anonymous else "one call"
            raise RequestError(
                ErrorKind.TOO_LARGE,
                f"the request needs {wanted >> 20} MiB or more of the server's memory, and {whose} "
                f"may have {int(limit) >> 20} (--request-memory); send less in one request",
            )
        if allowance.anonymous and self.used_anonymously + size > limit:
            raise _memory_full()
        # A tenant's other calls may hold no more than is left, which leaves room for the next one.
        left = self.capacity * _SMALL_CALLS_UP_TO - self.used - size
        share = max(left, self.capacity * _TENANT_FRACTION)
        if allowance.tenant.has_neighbours and allowance.account.held - allowance.held > share:
            raise RequestError(
                ErrorKind.OVERLOADED,
                "this key's calls hold its share of the server's memory for requests "
                "(--request-memory); try again shortly",
            )
        small = wanted <= _SMALL_CALL_BYTES and not allowance.anonymous
        while self.used + size > self.capacity * (
            _SMALL_CALLS_UP_TO if small else _LARGE_CALLS_UP_TO
        ):
            largest = self._largest_waiting_for_client()
            if not (small and largest and largest.held > wanted):
                raise _memory_full()
            largest.interrupt(_memory_full())

    def interrupt_until_within_capacity(self) -> None:
        """Interrupts calls until the rest fit, starting with large ones whose clients are slow."""
        while self.used > self.capacity:
            victim = self._largest_waiting_for_client()
            if not victim or victim.held <= _SMALL_CALL_BYTES:
                victim = max(self.allowances, key=_HELD)
            victim.interrupt(_memory_full())

    def _largest_waiting_for_client(self) -> "Allowance | None":
        waiting = (
            allowance for allowance in self.allowances if allowance.receiving or allowance.sending
        )
        return max(waiting, key=_HELD, default=None)

    def _collect_garbage(self) -> None:
        """Calls leave reference cycles, and Python's collector counts objects, not their bytes."""
        self._garbage = 0
        gc.collect()
        asyncio.get_running_loop().run_in_executor(None, memory.return_freed_memory)


class Allowance:
    """One call's share of the memory budget, and its access to the worker threads.

    Sizes are estimates in bytes. Whatever the call still holds is freed when it ends.
    """

    def __init__(
        self, budget: MemoryBudget, interrupt: Callable[[RequestError], None], anonymous: bool
    ) -> None:
        self.budget, self._interrupt = budget, interrupt
        self.anonymous = anonymous  # the server has a key, and this caller did not send it
        self.held = 0
        self.tenant, self.account = DEFAULT_TENANT, budget.accounts[DEFAULT_TENANT.name]
        # True while the call waits for its client to send the request, or to read the response.
        self.receiving = self.sending = False
        self.on_close: list[Callable[[], None]] = []  # each runs once, when the call ends

    def assign(self, tenant: Tenant) -> None:
        """Counts the call as this tenant's, once its key has been checked."""
        self.account.held -= self.held
        self.tenant, self.account = tenant, self.budget.accounts[tenant.name]
        self.account.held += self.held

    def reserve(self, size: int) -> None:
        """Reserves memory before using it. If this raises `RequestError`, the call must end."""
        try:
            self.budget.ensure_available(self, size)
        except RequestError:
            # Free its memory at once, or calls that arrive together would all refuse each other.
            self.budget.close(self)
            raise
        self.charge(size)

    def charge(self, size: int) -> None:
        """Charges for memory already in use. It never raises, but may interrupt any call."""
        budget = self.budget
        if self in budget.allowances:
            self.held += size
            self.account.held += size
            budget.used += size
            if self.anonymous:
                budget.used_anonymously += size
            if budget.used > budget.capacity:
                budget.interrupt_until_within_capacity()

    def release(self, size: int) -> None:
        size = min(size, self.held)
        self.held -= size
        self.account.held -= size
        self.budget.used -= size
        if self.anonymous:
            self.budget.used_anonymously -= size

    def interrupt(self, error: RequestError) -> None:
        """Frees the call's memory now, and makes the call end with this error."""
        if self in self.budget.allowances:
            self.budget.close(self)
            self._interrupt(error)

    async def run(self, cost: int, work: Callable[[], T]) -> T:
        """Runs CPU work, inline if it is small. `Workers` defines the unit of `cost`."""
        return await self.budget.workers.run(cost, work, self.anonymous, self.tenant.name)


def _memory_full() -> RequestError:
    return RequestError(
        ErrorKind.OVERLOADED,
        "the server's memory for requests is full (--request-memory); try again shortly",
    )
