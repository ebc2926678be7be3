"""Two replicas behind one router."""

import os

import pytest

from support import traffic
from support.server import SLOW, Server, wait_for


@pytest.fixture(scope="module")
def server(tiny):
    with Server.serve(tiny, "--replicas=2", "--max-restarts=0", faults=True) as running:
        wait_for(lambda: running.load.ready_replicas == 2)
        yield running


def test_shards_have_their_own_cores(server):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("one core cannot be shared out")
    first, second = (set(shard.cpu_affinity()) for shard in server.shards())
    assert not first & second


def test_requests_are_routed_by_cached_prefix_then_by_load(server):
    prefix = list(range(100, 356))
    server.client.generate(prefix, max_tokens=1)
    # With both replicas idle, this goes to the one with that prefix, and slows its steps.
    slow = server.client.stream("a", seed=SLOW, ignore_eos=True)
    next(slow)
    assert server.client.generate([*prefix, 7], max_tokens=1).usage.cached_tokens == 256
    # On the slow replica these tokens would take over eight minutes.
    assert (
        len(server.client.generate("b", max_tokens=2000, ignore_eos=True, timeout=120).tokens)
        == 2000
    )
    slow.close()
    server.wait_idle()


def test_a_dead_replicas_requests_move_to_a_live_one(server):
    requests = traffic.requests(12, max_tokens=600)
    undisturbed = traffic.Streams(server.client, requests).finish()
    streams = traffic.Streams(server.client, requests)
    wait_for(lambda: server.load.running_requests == 12)
    server.shards()[0].kill()
    assert streams.finish() == undisturbed
    assert (server.load.recoveries, server.load.ready_replicas, server.health()) == (1, 1, 200)
    assert "; 0 requests" not in server.log and "going on without that replica" in server.log
    server.wait_idle()
