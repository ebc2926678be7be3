"""Several routers, one of which loses its links to shards while clients still reach it."""

import pytest

from shardline import Client
from support import traffic
from support.fleet import Router, Shard, wait_for_shares
from support.links import Link
from support.server import wait_for

pytestmark = pytest.mark.full


@pytest.fixture
def shards(tiny, stack):
    return [stack.enter_context(Shard(tiny, f"--replica-name={name}")) for name in "ab"]


@pytest.fixture
def links(shards, stack):
    return [stack.enter_context(Link(shard)) for shard in shards]


def test_a_router_that_is_cut_off_sends_its_clients_on(tiny, shards, links, stack):
    routers = cut, other = [stack.enter_context(Router(tiny, each)) for each in (links, shards)]
    wait_for_shares(routers, 1, 1)
    requests = traffic.requests(4, max_tokens=200)
    undisturbed = traffic.Streams(other.client, requests).finish()
    client = stack.enter_context(Client([router.address for router in routers]))
    streams = traffic.Streams(client, requests)
    wait_for(lambda: cut.num_running)
    for link in links:
        link.is_up.clear()
    wait_for_shares(routers, 0, 2)
    wait_for(lambda: not cut.load.waiting_requests)
    assert streams.finish() == undisturbed
    status, reply = cut.http("/v1/completions", {"prompt": "a"})
    assert status == 503 and "cannot reach its shards" in reply["error"]["message"]
    for link in links:
        link.is_up.set()
    wait_for_shares(routers, 1, 1)
    assert cut.client.generate("a", max_tokens=1).tokens


def test_requests_still_wait_when_all_the_shards_have_crashed(tiny, shards, stack):
    routers = [stack.enter_context(Router(tiny, shards)) for _ in range(2)]
    wait_for_shares(routers, 1, 1)
    client = stack.enter_context(Client(routers[0].address, retry_seconds=0))
    requests = traffic.requests(2, max_tokens=200)
    undisturbed = traffic.Streams(client, requests).finish()
    streams = traffic.Streams(client, requests)
    wait_for(lambda: routers[0].num_running == 2)
    for shard in shards:
        shard.popen.kill()
    wait_for_shares(routers, 0, 0)
    stack.enter_context(Shard(tiny, "--replica-name=a", address=shards[0].address))
    assert streams.finish() == undisturbed


def test_one_silent_link_does_not_make_a_router_miss_its_turn(tiny, shards, links, stack):
    other = stack.enter_context(Router(tiny, shards))
    wait_for_shares([other], 2)
    links[0].is_up.clear()
    cut = stack.enter_context(Router(tiny, links))
    wait_for_shares([cut, other], 1, 1)
    assert other.figure("shardline_handovers_total") == 1
    links[0].is_up.set()
    other.popen.terminate()
    wait_for_shares([cut], 2)
