"""Requests that speculation speeds up, and a check that it changes none of their bits."""

from support import traffic
from support.server import wait_for

SLOW_STEPS = {"faults": True, "env": {"FAULT_STEP_SECONDS": "0.004"}}
SMALL = "--kv-cache-tokens=256", "--max-total-tokens=200"


def repetitive(**more):
    """A bias makes even a random model repeat itself, with another token now and then."""
    requests = traffic.requests(8, (20, 60), max_tokens=60)
    for index, request in enumerate(requests):
        request |= {"logit_bias": {70 + index: 24, 90: 21}, "frequency_penalty": 0.02} | more
    requests[0] |= {"temperature": 0, "logit_bias": {}, "frequency_penalty": 0}
    requests[1] |= {"temperature": 0, "repetition_penalty": 1.05, "presence_penalty": 0.5}
    requests[2] |= {"stop_token_ids": [72], "min_tokens": 23}
    requests[3] |= {"logit_bias": {66: 100}, "stop": ["a" * 29]}
    requests[4] |= {"constraint": {"regex": "[ab]{40}"}}
    return requests


def draft_counts(server):
    metrics = server.metrics()
    return [metrics[f"shardline_{name}_tokens_total"] for name in ("drafted", "accepted")]


def check(plain, server, requests):
    """Compares with `plain`: one by one, then batched through preemption and a killed shard."""
    truth = traffic.Streams(plain.client, requests).finish()
    assert traffic.one_by_one(server.client, requests) == truth
    drafted, accepted = draft_counts(server)
    metrics = server.metrics()
    assert 60 < accepted < drafted and metrics["tgi_request_skipped_tokens_sum"] == accepted
    assert metrics["shardline_generated_tokens_total"] == sum(map(len, truth))

    streams = traffic.Streams(server.client, requests * 2)
    wait_for(lambda: draft_counts(server)[1] > accepted + 20)
    server.shards()[-1].kill()
    assert streams.finish() == truth * 2
    assert server.load.preemptions and server.load.recoveries == 1
    server.wait_idle()
    return truth
