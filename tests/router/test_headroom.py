"""Who is admitted to a full server, and how tenants share the router's memory and threads."""

import asyncio
import contextlib
import threading

import pytest

from shardline_router.core.errors import RequestError
from shardline_router.runtime import admission
from shardline_router.runtime.admission import RefusalPacer, Ticket, Tickets
from shardline_router.runtime.budget import MemoryBudget
from shardline_router.runtime.workers import Workers
from support.tenant_simulation import tenant

LIMIT = 128


@pytest.fixture
def flood():
    """Sends calls until one is refused, and returns how many requests were admitted."""

    def send(name, priority=0, weight=1, count=1):
        before = tickets.num_open()
        while True:
            ticket = Ticket(tenant(name, weight), priority, lambda: count)
            if not tickets.fits(ticket, tickets.num_open(), LIMIT):
                return tickets.num_open() - before
            stack.enter_context(tickets.holding(ticket))

    tickets = Tickets()
    with contextlib.ExitStack() as stack:
        yield send
    assert tickets.num_open() == 0


def test_one_tenant_at_one_priority_gets_exactly_the_limit(flood):
    assert [flood("a", count=3), flood("a"), flood("a", priority=1)] == [126, 2, 0]


def test_each_further_tenant_gets_half_of_the_headroom_that_is_left(flood):
    assert [flood(name) for name in "abcdefghij"] == [128, 64, 32, 16, 8, 4, 2, 1, 1, 0]


def test_a_light_tenant_gets_less_headroom_but_some(flood):
    assert [flood("a", weight=1000), flood("b", weight=0.001), flood("c", weight=250)] == [
        128, 1, 26,
    ]  # fmt: skip


def test_urgent_calls_pass_batch_work_and_cannot_take_all_from_other_tenants(flood):
    assert [flood("a", priority) for priority in (100, 50, 0, -1, -2)] == [128, 64, 32, 0, 0]
    assert flood("b", priority=100) == 16


def test_refusals_are_slowed_only_while_they_come_fast(monkeypatch):
    now, pacer = 100.0, RefusalPacer()
    monkeypatch.setattr(admission.time, "monotonic", lambda: now)
    delays = [pacer.delay() for _ in range(500)]
    assert delays[:3] == pytest.approx([0, 0.02, 0.04]) and max(delays) == 1
    now += 1.5
    assert pacer.delay() == 0


def test_a_tenant_leaves_half_of_the_memory_to_the_others():
    def fill(name):
        with pytest.raises(RequestError, match="its share"):
            while True:
                allowance = stack.enter_context(budget.allowance(None))
                allowance.assign(tenant(name))
                allowance.reserve(1 << 20)
        return budget.accounts[name].held >> 20

    async def run():
        with stack:
            assert [fill("a"), fill("b"), fill("c")] == [43, 21, 11]
        assert not any(account.held for account in budget.accounts.values())

    budget, stack = MemoryBudget(100 << 20), contextlib.ExitStack()
    asyncio.run(run())


def test_a_tenants_work_does_not_queue_behind_anothers_backlog():
    async def run():
        def submit(name):
            work = workers.run(10**6, lambda: (go.wait(30), order.append(name)), tenant=name)
            return asyncio.create_task(work)

        workers = Workers()
        tasks = [submit(name) for name in "aaaaab"]
        await asyncio.sleep(0)
        go.set()
        await asyncio.gather(*tasks)

    order, go = [], threading.Event()
    asyncio.run(run())
    assert "".join(order) == "abaaaa"
