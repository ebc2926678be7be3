"""Steps that leave in bursts change no reply, and delay nothing by more than 50 ms of steps."""

import contextlib

import pytest

from support import adapters, families, traffic
from support.server import Server, wait_for

STEP_SECONDS = 0.004  # or longer, on a busy machine
STEPS_IN_50_MS = int(0.05 / STEP_SECONDS)
TIMED_STEPS = {"faults": True, "env": {"FAULT_STEP_SECONDS": str(STEP_SECONDS)}}
ENDLESS = {"input": "a", "max_tokens": 2000, "ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def bursting(tiny):
    with Server.serve(tiny, "--speculate=0", **TIMED_STEPS) as server:
        yield server


def steps_in_flight(server):
    metrics = server.metrics()
    return sum(
        sign * metrics[f'tgi_batch_inference_{name}{{method="{method}"}}']
        for name, sign in (("count", 1), ("success", -1), ("failure", -1))
        for method in ("prefill", "decode")
    )


def settled_steps(server):
    server.wait_idle()
    wait_for(lambda: not steps_in_flight(server))
    return server.load.steps


@contextlib.contextmanager
def paused_in_a_burst(server):
    """Stops the shard, so that the count of steps does not depend on how quick this test is."""
    (shard,) = server.shards()
    wait_for(lambda: steps_in_flight(server) > 2)
    shard.suspend()
    try:
        yield
    finally:
        shard.resume()


def test_a_cancel_takes_effect_in_time(bursting):
    next(stream := bursting.client.stream(**ENDLESS))
    with paused_in_a_burst(bursting):
        stream.close()
        bursting.wait_idle()
        cancelled_at = bursting.load.steps
    assert settled_steps(bursting) <= cancelled_at + STEPS_IN_50_MS


def test_a_new_request_starts_in_time(bursting):
    next(stream := bursting.client.stream(**ENDLESS))
    with paused_in_a_burst(bursting):
        new = traffic.Streams(bursting.client, [ENDLESS | {"max_tokens": 300}])
        wait_for(lambda: (load := bursting.load).running_requests + load.waiting_requests == 2)
        arrived_at = bursting.load.steps
    wait_for(lambda: new.tokens)
    stream.close()
    new.finish()
    # Each step from its first on gave the new request one token.
    assert settled_steps(bursting) - 300 <= arrived_at + STEPS_IN_50_MS


@pytest.mark.parametrize("stop", ["string", "token", "length"])
def test_a_stop_ends_the_reply_at_once_and_the_steps_in_time(bursting, stop):
    ending = {
        "string": {"stop": ["a" * 70]},
        "token": {"stop_token_ids": [70], "min_tokens": 69, "logit_bias": {66: 50, 70: 100}},
        "length": {"max_tokens": 70},
    }[stop]
    before, tokens = settled_steps(bursting), bursting.metrics()["shardline_generated_tokens_total"]
    reply = bursting.client.generate(**ENDLESS | {"logit_bias": {66: 100}} | ending)
    assert reply.usage.completion_tokens == 70
    assert settled_steps(bursting) - before <= 70 + (0 if stop == "length" else STEPS_IN_50_MS)
    assert bursting.metrics()["shardline_generated_tokens_total"] == tokens + 70


@pytest.mark.parametrize("family", ["lfm2", pytest.param("gemma2", marks=pytest.mark.full)])
def test_bursts_change_no_bit_on_two_shards_of_which_one_is_killed(tmp_path, family):
    """With the default speculation, a LoRA, and recurrent states or sliding windows."""
    families.write(family, model := tmp_path / "model")
    adapters.lora(model, tmp_path / "a")
    requests = traffic.requests(3, max_tokens=120)
    requests[1] |= {"model": "a"}
    flags = "--num-shard=2", f"--lora-adapters=a={tmp_path / 'a'}"
    with Server.serve(model, *flags, **TIMED_STEPS) as server:
        # There are no bursts while a grammar runs.
        next(grammar := server.client.stream("a", constraint={"regex": "a{900}"}))
        streams = traffic.Streams(server.client, requests)
        while streams.open:
            assert steps_in_flight(server) <= 2
        truth = streams.finish()
        grammar.close()
        assert traffic.one_by_one(server.client, requests) == truth

        next(endless := server.client.stream(**ENDLESS))  # so that even a busy machine has a burst
        streams = traffic.Streams(server.client, requests)
        wait_for(lambda: streams.tokens > 30 and steps_in_flight(server) > 2)
        server.shards()[-1].kill()
        assert streams.finish() == truth and server.load.recoveries == 1
        endless.close()
        server.wait_idle()
