"""Several routers that share the same shards."""

import asyncio
import contextlib
import functools
import http.client
import json
import random
import shutil
import signal
import threading
from collections import Counter

import grpc
import pytest

from shardline import Client
from shardline_proto import shard_pb2 as pb
from shardline_proto.link import MAX_ROUTERS, SECRET_HEADER, Address, Credentials
from shardline_proto.shard_pb2_grpc import ShardStub
from shardline_router.replicas import shard as shard_client
from shardline_router.replicas.session import ReplicaSession, ReplicaTaken
from support import encoders, models, traffic
from support.fleet import Nginx, Router, Shard, repeating, wait_for_shares
from support.server import SLOW, wait_for

HANDOVERS, RECOVERIES = "shardline_handovers_total", "shardline_recoveries_total"
CANNOT_START = """
from shardline_router.replicas.session import ReplicaLost, ReplicaSession
async def fail(*_):
    raise ReplicaLost("an injected fault")
ReplicaSession.read = fail
"""


@pytest.fixture(scope="module")
def shards(tiny):
    with Shard(tiny, "--replica-name=a") as a, Shard(tiny, "--replica-name=b") as b:
        yield a, b
        assert a.popen.poll() is None and b.popen.poll() is None, "a shard lost its weights"


@pytest.fixture(scope="module")
def pair(tiny, shards):
    with Router(tiny, shards) as first, Router(tiny, shards) as second:
        yield first, second


@pytest.fixture
def routers(pair):
    wait_for_shares(pair, 1, 1)
    return pair


def client_of(routers):
    return Client([router.address for router in routers], retry_seconds=120)


def streams_in_progress(router):
    """How many run there, or 0 if so few that all might end before a signal arrives."""
    running = router.num_running
    return running if running >= 6 else 0


@pytest.mark.timeout(1800)
@pytest.mark.quick(num_faults=[3])
@pytest.mark.parametrize("num_faults", [3, 20])
def test_kills_and_drains_of_a_router_change_no_stream(routers, shards, stack, num_faults):
    requests, rng = traffic.requests(16), random.Random(0)
    for index, request in enumerate(requests):
        request["max_tokens"] = 60 + 7 * index  # so that they never end together
    undisturbed = traffic.Streams(routers[0].client, requests).finish()
    client = stack.enter_context(client_of(routers))

    def stream(request):
        return traffic.trace(client.stream(**request, timeout=600))

    # SIGINT is a drain whose time is up: it fails the open streams, and then exits.
    signals = [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGKILL] * 5
    num_hit = Counter()
    with repeating([functools.partial(stream, request) for request in requests]) as replies:
        for number in signals[:num_faults]:
            victim, survivor = rng.sample(routers, 2)
            num_hit[number.name] += wait_for(functools.partial(streams_in_progress, victim))
            victim.popen.send_signal(number)
            wait_for_shares([survivor], 2)
            victim.restart()
            wait_for_shares(routers, 1, 1)
            assert survivor.figure(HANDOVERS) and not survivor.figure(RECOVERIES)
    print(f"{sum(map(len, replies))} streams; running when their router was hit: {num_hit}")
    for expected, traces in zip(undisturbed, replies, strict=True):
        assert all(trace == expected for trace in traces)
    assert all(shard.popen.poll() is None for shard in shards)


@pytest.mark.quick(rounds=[1])
@pytest.mark.parametrize("rounds", [1, 5])
def test_a_rolling_restart_fails_no_request_behind_nginx(routers, stack, tmp_path, rounds):
    nginx = stack.enter_context(Nginx(tmp_path, routers))
    wait_for(nginx.is_listening)

    def caller(path, body):
        connection = http.client.HTTPConnection("127.0.0.1", nginx.port, timeout=300)
        stack.callback(connection.close)

        def call():
            connection.request("POST", path, json.dumps(body))
            reply = connection.getresponse()
            text = reply.read().decode()
            assert reply.status == 200, text
            events = [line[5:] for line in text.splitlines() if line.startswith("data:")]
            parts = [json.loads(event) for event in events or [text] if "[DONE]" not in event]
            return [part["token"] if "token" in part else part["choices"] for part in parts]

        return call

    calls = [
        caller(
            "/v1/completions",
            {"prompt": "a", "seed": 1, "ignore_eos": True, "max_tokens": length, "stream": stream},
        )
        for stream in (False, True)
        for length in (1, 2, 30, 80)
    ]
    calls.append(caller("/generate_stream", {"inputs": "a", "parameters": {"max_new_tokens": 2}}))
    undisturbed = [call() for call in calls]
    pass_through_nginx = caller("/v1/completions", {"prompt": "a", "max_tokens": 1})

    def tries():
        return Counter(nginx.statuses.read_text().splitlines())

    def restart(router):
        """Some request must meet the router while it drains, and another while it is down."""
        wait_for(lambda: router.num_running)
        before = tries()
        with contextlib.closing(router.connect()) as connection:  # This keeps the drain going.
            body = {"prompt": "a", "ignore_eos": True, "max_tokens": 4000, "stream": True}
            connection.request("POST", "/v1/completions", json.dumps(body))
            with connection.getresponse() as stream:
                assert stream.status == 200 and stream.readline()
                router.popen.terminate()
                wait_for(lambda: (tries() - before)["503, 200"])
        assert router.popen.wait(120) == 0
        wait_for(lambda: (tries() - before)["502, 200"])
        router.restart()
        router.wait_ready()
        pass_through_nginx()  # By now it has sent on what this router refused, to the next.

    with repeating(calls) as replies:
        for router in routers * rounds:
            restart(router)
    print(f"the routers' answers to each request: {tries()}")
    for expected, received in zip(undisturbed, replies, strict=True):
        assert all(reply == expected for reply in received)


def test_a_spare_router_stands_by_and_takes_over(tiny, shards, routers):
    with Router(tiny, shards, "--recovery-timeout=0.1") as spare:
        wait_for(lambda: "stands by" in spare.log)
        status, _, text = spare.fetch("/health")
        assert status == 503 and "stands by" in text and spare.health("/health/live") == 200
        assert spare.http("/v1/completions", {"prompt": "a"})[0] == 503
        assert spare.figure("shardline_peer_routers") == 2
        routers[0].popen.kill()
        wait_for_shares([spare, routers[1]], 1, 1)
        assert spare.client.generate("a", max_tokens=1).tokens
    routers[0].restart()


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_a_shard_that_is_held_refuses_another_routers_session(shards, routers, num_ranks):
    async def claim():
        addresses = [Address.parse(shard.address) for shard in shards[:num_ranks]]
        ranks = [shard_client.Shard(at, at.host, Credentials(b"sesame")) for at in addresses]
        try:
            await ReplicaSession(ranks).open(pb.Allocate(router="late", blocks=1))
        finally:
            await asyncio.gather(*(rank.close() for rank in ranks))

    with pytest.raises(ReplicaTaken):
        asyncio.run(claim())
    assert all(router.client.generate("a", max_tokens=1, timeout=60).tokens for router in routers)


def test_a_shard_lists_a_limited_number_of_routers_and_only_with_its_secret(shards, routers):
    ended = threading.Event()

    def states(id):
        yield pb.RouterState(id=id)
        ended.wait()

    with grpc.insecure_channel(shards[0].address) as channel, contextlib.ExitStack() as calls:
        calls.callback(ended.set)

        def attend(id, secret=b"sesame"):
            call = ShardStub(channel).Attend(states(id), metadata=[(SECRET_HEADER, secret)])
            calls.callback(call.cancel)
            return next(call)

        for id in range(MAX_ROUTERS - 2):
            roster = attend(str(id))
        assert len(roster.routers) == MAX_ROUTERS
        assert roster.holder in {state.id for state in roster.routers if state.num_replicas}
        with pytest.raises(grpc.RpcError, match="routers share it already"):
            attend("one too many")
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            attend("stranger", b"wrong")
    wait_for(lambda: routers[0].figure("shardline_peer_routers") == 1)


@pytest.mark.full
def test_a_frozen_router_loses_its_replica_and_gets_one_back_when_it_wakes(routers):
    frozen, other = routers
    requests = traffic.requests(4, max_tokens=300)
    undisturbed = traffic.Streams(other.client, requests).finish()
    streams = traffic.Streams(frozen.client, requests)
    wait_for(lambda: streams.tokens > 20)
    frozen.popen.send_signal(signal.SIGSTOP)
    wait_for_shares([other], 2)
    meanwhile = traffic.Streams(other.client, requests)
    wait_for(lambda: meanwhile.tokens > 20)
    frozen.popen.send_signal(signal.SIGCONT)
    assert streams.finish() == meanwhile.finish() == undisturbed
    wait_for_shares(routers, 1, 1)


@pytest.mark.full
def test_a_frozen_standby_does_not_hold_up_a_takeover(tiny, shards, routers):
    with Router(tiny, shards) as spare:
        wait_for(lambda: "stands by" in spare.log)
        spare.popen.send_signal(signal.SIGSTOP)
        routers[0].popen.kill()
        wait_for_shares(routers[1:], 2)
        assert routers[1].figure("shardline_peer_routers") == 1  # The shards still list it.
        spare.popen.kill()
    routers[0].restart()


@pytest.mark.full
def test_a_router_that_cannot_start_a_replica_leaves_it_to_the_others(
    tiny, shards, routers, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(CANNOT_START)
    with Router(tiny, shards, env={"PYTHONPATH": str(tmp_path)}) as broken:
        wait_for(lambda: "stands by" in broken.log)
        routers[0].popen.kill()
        wait_for(lambda: "an injected fault" in broken.log)
        wait_for(lambda: routers[1].figure("shardline_peer_routers") == 0)
        wait_for_shares([routers[1], broken], 2, 0)
        assert broken.http("/v1/completions", {"prompt": "a"})[0] == 503
    routers[0].restart()


@pytest.mark.full
def test_a_draining_router_keeps_only_the_replica_that_its_request_uses(tiny, stack):
    shards = [stack.enter_context(Shard(tiny, f"--replica-name={name}")) for name in "abc"]
    first = stack.enter_context(Router(tiny, shards))
    wait_for_shares([first], 3)
    second = stack.enter_context(Router(tiny, shards))
    wait_for_shares([first, second], 2, 1)
    stream = first.client.stream("a", seed=SLOW, ignore_eos=True)
    next(stream)
    first.popen.terminate()
    wait_for_shares([first, second], 1, 2)
    assert first.num_running == 1 and "; 1 requests" not in first.log
    stream.close()
    assert first.popen.wait(60) == 0
    wait_for_shares([second], 3)


@pytest.mark.full
def test_a_router_that_was_displaced_sends_its_clients_on(tiny, stack):
    shards = [stack.enter_context(Shard(tiny))]
    first = stack.enter_context(Router(tiny, shards))
    first.wait_ready()
    second = stack.enter_context(Router(tiny, shards))
    wait_for(lambda: "stands by" in second.log)
    connection = stack.enter_context(contextlib.closing(first.connect()))
    body = {"prompt": "a", "seed": SLOW, "ignore_eos": True, "max_tokens": 1000}
    connection.request("POST", "/v1/completions", json.dumps(body))
    wait_for(lambda: first.num_running)
    first.popen.send_signal(signal.SIGSTOP)
    second.wait_ready()
    first.popen.send_signal(signal.SIGCONT)
    reply = connection.getresponse()
    assert reply.status == 503 and "has taken over" in reply.read().decode()


@pytest.mark.full
def test_after_a_shard_crash_the_router_with_open_requests_gets_a_replica(tiny, stack):
    shards = [stack.enter_context(Shard(tiny, f"--replica-name={name}")) for name in "abc"]
    # The lists overlap only partly, so that it is known who holds what.
    poor = stack.enter_context(Router(tiny, shards[:2]))
    wait_for_shares([poor], 2)
    rich = stack.enter_context(Router(tiny, shards[1:]))
    wait_for_shares([poor, rich], 2, 1)
    poor.popen.kill()
    wait_for_shares([rich], 2)
    poor.restart()
    wait_for_shares([poor, rich], 1, 2)

    def crash(shard):
        """The HTTP reply, which no client resumes, is open when the shard dies."""
        connection = stack.enter_context(contextlib.closing(poor.connect()))
        connection.request("POST", "/v1/completions", json.dumps(body))
        wait_for(lambda: poor.num_running)
        shard.popen.kill()
        shard.popen.wait()
        return lambda: json.load(connection.getresponse())["choices"]

    body = {"prompt": "a", "seed": 1, "ignore_eos": True, "max_tokens": 300}
    undisturbed = poor.http("/v1/completions", body)[1]["choices"]
    assert crash(shards[0])() == undisturbed
    wait_for_shares([poor, rich], 1, 1)

    # Now no router has one to spare. The shard comes back to the stranded one, not to a standby.
    spare = stack.enter_context(Router(tiny, shards[1:]))
    wait_for(lambda: "stands by" in spare.log)
    reply = crash(shards[1])
    stack.enter_context(Shard(tiny, "--replica-name=b", address=shards[1].address))
    assert reply() == undisturbed
    wait_for_shares([poor, rich, spare], 1, 1, 0)


@pytest.mark.full
def test_routers_share_replicas_of_two_shards_but_not_with_one_that_refuses_them(
    tiny, stack, tmp_path
):
    flags = [("--num-shard=2", f"--rank={rank}") for rank in (0, 1, 0, 1)]  # with no names
    shards = [stack.enter_context(Shard(tiny, *each)) for each in flags]
    routers = [stack.enter_context(Router(tiny, order)) for order in (shards, shards[::-1])]
    wait_for_shares(routers, 1, 1)
    retokenized = shutil.copytree(tiny, tmp_path / "retokenized")
    models.sentencepiece_tokenizer(retokenized, [])
    stranger = stack.enter_context(Router(retokenized, shards))
    wait_for(lambda: stranger.health() == 503 and "tokenizer" in stranger.fetch("/health")[2])

    requests = traffic.requests(8, max_tokens=200)
    client = stack.enter_context(client_of(routers))
    undisturbed = traffic.Streams(client, requests).finish()
    for victim, survivor in routers, routers[::-1]:
        streams = traffic.Streams(client, requests)
        wait_for(lambda victim=victim: victim.num_running)
        victim.popen.kill()
        wait_for_shares([survivor], 2)
        assert survivor.figure("shardline_peer_routers") == 0
        victim.restart()
        wait_for_shares(routers, 1, 1)
        assert streams.finish() == undisturbed and not survivor.figure(RECOVERIES)


@pytest.mark.full
def test_a_busy_pooling_replica_is_handed_over(stack, tmp_path):
    model, texts = encoders.embedder(tmp_path), ["A short text.", "And another one."] * 8
    shards = [stack.enter_context(Shard(model, f"--replica-name={name}")) for name in "ab"]
    first = stack.enter_context(Router(model, shards))
    wait_for_shares([first], 2)

    def embed(router=first):
        status, reply = router.http("/v1/embeddings", {"input": texts})
        assert status == 200, reply
        return reply["data"]

    undisturbed = embed()
    with repeating([embed] * 4) as replies:
        second = stack.enter_context(Router(model, shards))
        wait_for_shares([first, second], 1, 1)
    assert all(reply == undisturbed for each in replies for reply in each)
    assert embed(second) == undisturbed
    assert (first.figure(HANDOVERS), first.figure(RECOVERIES)) == (1, 0)
