"""Decides which calls a full server still accepts. docs/scheduling.md gives the rules to users.

Nothing that was accepted is displaced. Instead a limit has as much headroom again, for those who
did not fill it. Each may take only a part of what is still free, so some is left for the next.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import ceil

from shardline_router.core.tenants import Tenant

_CALLS_REMEMBERED = 16


@dataclass(eq=False, slots=True)
class Ticket:
    """One admitted call."""

    tenant: Tenant
    priority: int
    num_open: Callable[[], int]  # its requests that have not ended


class Tickets:
    """The open calls that one limit counts."""

    def __init__(self) -> None:
        self._open: set[Ticket] = set()
        self._mean_seconds = 0.0  # for which the last few were open
        self._num_closed = 0

    def num_open(self) -> int:
        return sum([ticket.num_open() for ticket in self._open])

    @contextlib.contextmanager
    def holding(self, ticket: Ticket) -> Iterator[None]:
        start = time.monotonic()
        self._open.add(ticket)
        try:
            yield
        finally:
            self._open.remove(ticket)
            self._num_closed += 1
            weight = min(self._num_closed, _CALLS_REMEMBERED)
            self._mean_seconds += (time.monotonic() - start - self._mean_seconds) / weight

    def seconds_until_room(self, ticket: Ticket) -> float:
        """How long it should take for as many requests to end as this one has (Little's law)."""
        return self._mean_seconds * ticket.num_open() / max(1, self.num_open())

    def fits(self, ticket: Ticket, num_open: int, limit: int) -> bool:
        """Whether the call may join `num_open` requests, under the limit or in its headroom."""
        count, tenant = ticket.num_open(), ticket.tenant
        if num_open + count <= limit:
            return True
        used = max(0, num_open - limit)
        free = limit - used
        others = [other for other in self._open if other.tenant.name != tenant.name]
        own = self._open.difference(others)
        num_own = num_open - sum([other.num_open() for other in others])
        num_as_urgent = num_own - sum([o.num_open() for o in own if o.priority > ticket.priority])
        heaviest = max([other.tenant.weight for other in (ticket, *others)])
        return (
            num_as_urgent + count <= ceil(free * tenant.weight / heaviest)
            # Or one tenant could take it all, by raising its priority step by step.
            and min(num_own, used) + count <= 3 * free
        )


class RefusalPacer:
    """Slows a tenant's refusals to a steady rate, once they come faster than that.

    Clients that retry at once would otherwise keep the event loop busy with their refusals, and
    every other tenant's requests and steps would wait behind those.
    """

    _SECONDS_APART, _MAX_SECONDS = 0.02, 1.0

    def __init__(self) -> None:
        self._next_time = 0.0

    def delay(self) -> float:
        """The seconds to wait before answering one more."""
        now = time.monotonic()
        delay = min(max(0.0, self._next_time - now), self._MAX_SECONDS)
        self._next_time = now + delay + self._SECONDS_APART
        return delay
