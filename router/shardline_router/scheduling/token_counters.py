"""Weighted fair queueing by tokens, after the Virtual Token Counter (arXiv:2401.00588)."""

from collections import abc
from math import inf

from shardline_router.core.tenants import Tenant

# A tenant that has been idle starts this many tokens ahead of the busy ones, however long it was
# idle. So a prompt of this length goes first as a whole, and not in turns with a flood's.
HEAD_START_TOKENS = 1024
# A tenant may take rows that a wanting one cannot use, for lack of slots. The clock then follows it
# at this distance, or it would owe more and more.
_MAX_DEBT_TOKENS = 16384


class TokenCounters:
    """Counts each tenant's tokens, divided by its weight. The lowest count goes first.

    A clock follows the tenants that want more than they get. No count lags it by more than the
    head start, so a tenant that asks for less than its share saves up no more than that.
    """

    def __init__(self) -> None:
        self._counts: dict[str, float] = {}
        self._clock = 0.0

    def count(self, tenant: Tenant) -> float:
        lowest = self._clock - HEAD_START_TOKENS / tenant.weight
        return max(self._counts.get(tenant.name, -inf), lowest)

    def charge(self, tenant: Tenant, num_tokens: int) -> None:
        self._counts[tenant.name] = count = self.count(tenant) + num_tokens / tenant.weight
        self._clock = max(self._clock, count - _MAX_DEBT_TOKENS / tenant.weight)

    def end_step(self, wanting: abc.Iterable[Tenant]) -> None:
        """`wanting` are the tenants that had work for which the step had no room."""
        all_served = max(self._counts.values(), default=0)
        self._clock = max(self._clock, min(map(self.count, wanting), default=all_served))
