"""`shardline serve` recovers when its shards die or hang."""

import contextlib
import json
import random
import signal
import time
from pathlib import Path

import pytest

from shardline import ShardlineError
from support import models, traffic
from support.server import HANG_ONCE, KILL, RAISE, SLOW, Server, gone, wait_for


def storm(server, requests, faults, seed):
    """Kills or freezes shards in prefill and in decode, and checks that no stream changes."""
    rng, started, in_prefill = random.Random(seed), server.children(), 0
    undisturbed = traffic.Streams(server.client, requests).finish()
    # New shards have an empty prefix cache, so the prompts are prefilled again.
    server.shards()[0].kill()
    wait_for(lambda: server.load.recoveries == 1 and server.load.ready_replicas)

    streams = traffic.Streams(server.client, requests)
    wait_for(lambda: server.load.running_requests + server.load.waiting_requests == len(requests))
    for fault in range(faults):
        steps = server.load.steps
        if fault % 2:
            wait_for(lambda: server.load.running_requests == len(requests), 120)
            steps = server.load.steps + 3
        wait_for(lambda steps=steps: server.load.steps > steps)
        time.sleep(rng.uniform(0, 0.03))
        assert streams.open == len(requests)
        in_prefill += server.load.waiting_requests > 0
        started += (shards := server.shards())
        rng.choice(shards).send_signal([signal.SIGKILL, signal.SIGSTOP][(fault + 1) // 2 % 2])
        wait_for(lambda n=fault + 2: server.load.recoveries == n and server.load.ready_replicas)
    assert streams.finish() == undisturbed

    server.wait_idle()
    alive = server.children()
    assert len(alive) == 3 and all(gone(process) or process in alive for process in started)
    assert not list(Path("/dev/shm").glob("shardline-*"))
    assert 0 < in_prefill < faults and "Traceback" not in server.log


@pytest.mark.parametrize(
    "collective", [[], ["--shm-dir=/nonexistent"]], ids=["shared memory", "gloo"]
)
def test_streams_are_unchanged_by_faults(tiny, collective, request):
    # Two faults are a kill in prefill and a freeze in decode. Four have the other two cases too.
    faults = 2 if collective and not request.config.getoption("--full") else 4
    flags = "--num-shard=2", "--heartbeat-timeout=1.5", "--max-batch-prefill-tokens=32"
    with Server.serve(tiny, *flags, *collective) as server:
        storm(server, traffic.requests(16, (200, 400), max_tokens=175 * faults), faults, seed=0)


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_twenty_faults_on_a_real_model():
    with Server.serve(
        models.SMOL_135M, "--num-shard=2", "--quantize=int4", "--heartbeat-timeout=2"
    ) as server:
        storm(server, traffic.requests(16, (60, 120), max_tokens=200), faults=20, seed=1)


def test_a_step_that_hangs_in_a_shard_that_still_answers(tiny, tmp_path):
    request = {"input": "a", "max_tokens": 9, "seed": HANG_ONCE, "ignore_eos": True}
    env = {"FAULT_MARKER": str(tmp_path / "hung")}
    with Server.serve(tiny, "--heartbeat-timeout=1.5", faults=True, env=env) as server:
        (shard,) = server.shards()
        assert traffic.one_by_one(server.client, [request]) == traffic.one_by_one(
            server.client, [request]
        )
        assert gone(shard) and "no progress" in server.log


@pytest.mark.parametrize(
    "poison", [KILL, pytest.param(RAISE, marks=pytest.mark.full)], ids=["kills", "raises"]
)
def test_a_request_that_brings_shards_down_is_the_only_one_to_fail(tiny, poison):
    requests = traffic.requests(6, max_tokens=1500)
    with Server.serve(tiny, faults=True) as server:
        undisturbed = traffic.Streams(server.client, requests).finish()
        streams = traffic.Streams(server.client, requests)
        wait_for(lambda: server.load.running_requests == 6)
        with pytest.raises(ShardlineError, match=r"INTERNAL.*this request"):
            server.client.generate("a", seed=poison)
        assert streams.finish() == undisturbed
        server.wait_idle()


def test_progress_resets_the_restart_limit(tiny):
    with Server.serve(tiny, "--max-restarts=1") as server:
        for crash in (1, 2, 3):
            server.shards()[0].kill()
            wait_for(lambda crash=crash: server.load.recoveries == crash)
            assert (server.health(), server.health("/health/live")) == (503, 200)
            assert len(server.client.generate("a", max_tokens=3, ignore_eos=True).tokens) == 3


def test_giving_up_fails_open_requests_says_why_and_leaves_nothing(tmp_path):
    models.llama(tmp_path)
    body = {"prompt": "a", "seed": SLOW, "max_tokens": 999, "ignore_eos": True, "stream": True}
    with (
        Server.serve(tmp_path, "--max-restarts=2", faults=True) as server,
        contextlib.closing(server.connect()) as http,
    ):
        http.request("POST", "/v1/completions", json.dumps(body))
        stream = server.client.stream("a", seed=SLOW, ignore_eos=True)
        next(stream)
        children = server.children()
        (tmp_path / "model.safetensors").unlink()
        server.shards()[0].kill()

        with pytest.raises(ShardlineError, match=r"UNAVAILABLE.*safetensors"):
            list(stream)
        *_, error, done, _ = http.getresponse().read().split(b"\n\n")
        assert (json.loads(error[6:])["error"]["code"], done) == (503, b"data: [DONE]")
        assert server.popen.wait(30) == 1 and all(map(gone, children))
        last = server.log.splitlines()[-1]
        assert last.startswith("error: shard 0") and "no .safetensors file" in last
        assert "in 0 s" in server.log and "in 0.25 s" in server.log
