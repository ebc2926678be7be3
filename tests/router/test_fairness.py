"""Tenants and priorities, in seeded simulations of the scheduler with a cost model of a step."""

import statistics

import pytest

from shardline_router.core.tenants import DEFAULT_TENANT
from shardline_router.scheduling.token_counters import HEAD_START_TOKENS
from support.tenant_simulation import Client, Simulation, tenant

A, B, C = tenant("a"), tenant("b"), tenant("c")


def p99(values):
    return statistics.quantiles(values, n=100, method="inclusive")[-1]


@pytest.mark.parametrize(
    ("limits", "tolerance"),
    [({}, 0.05), ({"slots": 4}, 0.15), ({"slots": 16}, 0.1), ({"cache_tokens": 2048}, 0.25)],
    ids=["rows", "few slots", "slots", "blocks"],
)
@pytest.mark.quick(weight=[3])
@pytest.mark.parametrize("weight", [1, 3, 0.5])
def test_tokens_follow_the_weights_whatever_is_scarce(limits, tolerance, weight):
    talkers = [Client("a", tenant("a", weight), [20, 40], 100)] * 40
    readers = [Client("b", B, [30, 300], 30)] * 80
    simulation = Simulation(talkers + readers, **limits).run(60)
    ratio = simulation.tokens["a"] / simulation.tokens["b"]
    assert ratio == pytest.approx(weight, rel=tolerance)
    assert simulation.scheduler.num_preemptions < simulation.finished.total()


def test_a_tenant_that_was_idle_gets_only_the_head_start():
    simulation = Simulation([Client("a", A, [50], 4)] * 20).run(30)
    simulation.tokens.clear()
    simulation.start([Client("b", B, [50], 4)] * 20)
    tokens = simulation.run(10).tokens
    assert tokens["b"] - tokens["a"] == pytest.approx(HEAD_START_TOKENS, abs=200)


def test_a_tenant_that_lacks_slots_does_not_put_the_others_in_endless_debt():
    stuck = [Client("a", A, [4], 4000)] * 3
    simulation = Simulation(stuck + [Client("b", B, [500], 2)] * 2, slots=4, step_seconds=0)
    simulation.run(100).tokens.clear()
    simulation.start([Client("c", C, [500], 2)] * 2)
    assert simulation.run(40).tokens["b"] > 4000


@pytest.mark.parametrize(("prompts", "reply"), [([16, 64, 1000], 64), ([16], 200)])
def test_a_lone_tenant_gets_nearly_what_a_server_without_tenants_gives(prompts, reply):
    plain, shared = (
        Simulation([Client("a", one, prompts, reply)] * 128).run(30).tokens["a"]
        for one in (DEFAULT_TENANT, A)
    )
    assert shared > 0.9 * plain


@pytest.mark.parametrize("flood", [([16, 64, 1000], 64), ([16], 400)], ids=["prompts", "replies"])
@pytest.mark.quick(length=[16, 64])
@pytest.mark.parametrize("length", [16, 32, 64, 200, 900])
def test_a_flood_at_most_doubles_a_neighbours_time_to_the_first_token(flood, length):
    victim = Client("victim", A, [length], 8, pause=length / 150)
    polite, flooded = (
        p99(Simulation([victim, *others]).run(80 * victim.pause).first_token_seconds["victim"])
        for others in ([victim._replace(name="b", tenant=B)], [Client("b", B, *flood)] * 128)
    )
    assert flooded < 2 * polite


def test_a_tenant_waits_behind_its_own_flood():
    flood = [Client("flood", A, [64], 8)] * 128
    simulation = Simulation([*flood, Client("same", A, [64], 8, 1), Client("other", B, [64], 8, 1)])
    waits = simulation.run(20).first_token_seconds
    assert min(waits["same"]) > 20 * max(waits["other"])


def test_a_reply_keeps_its_pace_beside_a_flood_and_during_a_newcomers_prompt():
    reader = Client("a", A, [4], 100)
    alone = statistics.mean(Simulation([reader]).run(10).reply_seconds["a"])
    flooded = Simulation([reader, *[Client("b", B, [16], 400)] * 127]).run(20)
    assert statistics.mean(flooded.reply_seconds["a"]) < 4 * alone  # 16 times, in whole batches

    simulation = Simulation([Client("a", A, [4], 8000)]).run(15)
    simulation.start([Client("b", B, [1000], 2)])
    before = simulation.tokens["a"]
    assert simulation.run(0.8).tokens["a"] - before >= 10


@pytest.mark.parametrize("limits", [{"slots": 8}, {"cache_tokens": 2048}], ids=["slots", "blocks"])
def test_a_tenant_does_not_wait_for_anothers_long_replies_to_end(limits):
    simulation = Simulation([Client("b", B, [200], 1500)] * 20, **limits).run(5)
    simulation.start([Client("a", A, [300], 4, pause=0.5)])
    waits = simulation.run(8).first_token_seconds["a"]
    assert len(waits) > 5 and max(waits) < 0.6


@pytest.mark.parametrize(("urgent", "batch"), [(DEFAULT_TENANT,) * 2, (A, A), (A, B)])
@pytest.mark.parametrize("slots", [1, 16])
def test_every_priority_progresses_and_the_urgent_one_keeps_most(urgent, batch, slots):
    clients = [Client("urgent", urgent, [200], 8, priority=-1)] * 20
    clients += [
        Client(name, batch, [100], 20, priority=p) for p, name in ((5, "low"), (99, "last"))
    ]
    simulation = Simulation(clients, slots=slots).run(30)
    assert simulation.finished["low"] >= 2 and simulation.finished["last"] >= 2
    assert simulation.tokens["urgent"] > 0.85 * simulation.tokens.total()

    sequences = simulation.scheduler.remove_all()
    assert all(sequence.priority == sequence.owner[0].priority for sequence in sequences)
    assert simulation.scheduler.kv_cache.pool.in_use == 0


def test_a_promoted_reply_holds_the_only_slot_only_for_a_while():
    clients = [Client("urgent", A, [200], 8)] * 2 + [Client("batch", A, [10], 9000, priority=9)]
    simulation = Simulation(clients, slots=1).run(30)
    assert simulation.tokens["batch"] > 2 * 256
    assert max(simulation.first_token_seconds["urgent"]) < 3


def test_a_tenant_that_comes_back_soon_waits_for_a_shorter_step_than_a_rare_one():
    def median_wait(pause):
        clients = [Client("victim", A, [16], 2, pause), *[Client("b", B, [500], 2)] * 20]
        return statistics.median(Simulation(clients).run(30 * pause).first_token_seconds["victim"])

    assert median_wait(1) < 0.85 * median_wait(60)


def test_a_short_prompt_never_waits_for_a_whole_step_of_a_flood():
    clients = [Client("victim", A, [16], 4, 0.3), *[Client("b", B, [500], 2)] * 20]
    simulation = Simulation(clients).run(30)
    _, *later = simulation.first_token_seconds["victim"]  # Nothing announces the first.
    alone = min(Simulation(clients[:1]).run(5).first_token_seconds["victim"])
    assert max(later) < 2.3 * alone  # a step of its own length, and then its own
