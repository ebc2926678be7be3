"""A real server on the `cuda` back end, whose shard is killed in the middle of its replies."""

import os

import pytest
import torch

from support import oracle, traffic
from support.cases import long
from support.server import START_SECONDS, Server, gone, wait_for

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# On a GPU, a reply must be long to be still running when the shard is killed.
STREAMS, PROMPT, SHORT_REPLY, LONG_REPLY, STEP_TOKENS = (
    (3, (5, 20), 3, 10, 16) if INTERPRETED else (16, (20, 300), 50, 1000, 256)
)
REQUESTS = [
    request | {"max_tokens": LONG_REPLY} if index < 2 else request
    for index, request in enumerate(traffic.requests(STREAMS, PROMPT, SHORT_REPLY))
]


def serve(model, dtype, *flags):
    """Its limits are small, so that many can share a GPU."""
    limits = f"--max-concurrent-requests={STREAMS}", f"--max-batch-prefill-tokens={STEP_TOKENS}"
    # With `auto`, a kernel that fails its self-check does not hide the rest of the test.
    kernels = "auto" if torch.cuda.is_available() else "cuda"
    flags += "--num-shard=1", "--kv-cache-tokens=8192", f"--dtype={dtype}", f"--kernels={kernels}"
    return Server.serve(model, *limits, *flags)


def through_a_kill(server):
    (shard,), steps = server.shards(), server.load.steps
    streams = traffic.Streams(server.client, REQUESTS)
    wait_for(lambda: streams.tokens > STREAMS and server.load.steps > steps + 3, START_SECONDS)
    shard.kill()
    wait_for(lambda: gone(shard))
    load = server.load
    assert load.running_requests + load.waiting_requests, "the replies ended before the kill"
    traces = streams.finish()
    assert server.load.recoveries == 1
    return traces


def assert_ran_on_the_kernels(server):
    info = server.client.info()
    assert info.kernels.startswith("cuda/") and info.fallbacks == []
    assert "Traceback" not in server.log


@long
def test_replies_go_on_through_a_killed_shard(tiny, dtype):
    with serve(tiny, dtype) as server:
        traces = through_a_kill(server)
        status, reply = server.http("/v1/completions", {"prompt": "a", "max_tokens": 2})
        assert status == 200 and reply["usage"]["completion_tokens"] > 0
        guided = server.client.generate("a", constraint={"regex": "[<>]{2}"}, max_tokens=4)
        assert len(guided.text) == 2 and set(guided.text) <= set("<>")
        # A token that was lost or repeated would change the logprobs of those after it.
        for request, trace in zip(REQUESTS, traces, strict=True):
            tokens = [token for _, token, _ in trace]
            assert len(tokens) == request["max_tokens"]
            truth = oracle.logprobs(oracle.cached(tiny), request["input"] + [t.id for t in tokens])
            oracle.assert_close([t.logprob for t in tokens], truth[-len(tokens) :], 0.05)
        assert_ran_on_the_kernels(server)


@long
@pytest.mark.parametrize("flags", [[], ["--quantize=int4"]], ids=["16-bits", "4-bits"])
def test_deterministic_replies_are_the_same_alone_under_load_and_through_a_kill(tiny, dtype, flags):
    with serve(tiny, dtype, "--deterministic", *flags) as server:
        under_load = traffic.Streams(server.client, REQUESTS).finish()
        assert_same(traffic.one_by_one(server.client, REQUESTS), under_load)
        assert_same(through_a_kill(server), under_load)
        assert_ran_on_the_kernels(server)


def assert_same(traces, expected):
    """Token by token, as pytest would take minutes to show how two long lists differ."""
    for request, pair in enumerate(zip(traces, expected, strict=True)):
        for position, (ours, theirs) in enumerate(zip(*pair, strict=True)):
            assert ours == theirs, f"request {request} differs at its token {position}"
