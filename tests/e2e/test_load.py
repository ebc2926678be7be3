"""Behaviour under load: same output, bounded queue, cancellation, slow readers."""

import contextlib
import json
import socket

import grpc
import pytest

from shardline import ShardlineError
from shardline_proto import generation_pb2 as pb
from shardline_proto.generation_pb2_grpc import GenerationStub
from support import models, traffic
from support.server import LONG_STEP, SLOW, Server, wait_for


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param([], marks=pytest.mark.full),
        ["--quantize=int4"],
        pytest.param(["--quantize=int4", "--num-shard=2"], marks=pytest.mark.full),
    ],
    ids=str,
)
def test_same_output_alone_batched_after_a_prefix_hit_and_through_preemption(tiny, flags):
    requests = traffic.requests(16, max_tokens=100)
    with Server.serve(tiny, *flags, "--threads=2") as server:
        alone = traffic.one_by_one(server.client, requests)
        hit = list(server.client.stream(**requests[0]))
        assert hit[-1].usage.cached_tokens >= 16 and traffic.trace(hit) == alone[0]
        assert traffic.Streams(server.client, requests).finish() == alone
        assert server.load.preemptions == 0
    tight = ["--kv-cache-tokens=512", "--max-batch-prefill-tokens=23", "--threads=1"]
    with Server.serve(tiny, *flags, *tight) as server:
        assert traffic.Streams(server.client, requests).finish() == alone
        assert server.load.preemptions > 0
        server.wait_idle()


@pytest.mark.full
def test_same_output_on_a_real_model():
    requests = traffic.requests(16, max_tokens=24)
    with Server.serve(models.SMOL_135M, "--quantize=int4", "--kv-cache-tokens=768") as server:
        batch = traffic.Streams(server.client, requests).finish()
        assert server.load.preemptions > 0
        assert traffic.one_by_one(server.client, requests) == batch


def test_a_request_must_fit_the_input_limit_and_the_whole_pool(tiny):
    flags = "--kv-cache-tokens=128", "--max-total-tokens=1000", "--max-input-tokens=100"
    with Server.serve(tiny, *flags) as server:
        with pytest.raises(ShardlineError, match=r"150.*--kv-cache-tokens.*128"):
            server.client.generate([5] * 50, max_tokens=100)
        with pytest.raises(ShardlineError, match=r"101.*--max-input-tokens.*100"):
            server.client.generate([5] * 101, max_tokens=1)
        assert server.client.generate([5] * 50, ignore_eos=True).usage.completion_tokens == 78


@contextlib.contextmanager
def open_request(server, api, streaming, **settings):
    """Sends a request, never reads the reply, and hangs up when the `with` body ends."""
    settings = {"prompt": "x", "max_tokens": 4000, "ignore_eos": True, "seed": SLOW} | settings
    if api == "grpc":
        # A small window, so that a stream that is not read really blocks.
        options = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(server.address, options) as channel:
            stub = GenerationStub(channel)
            call = (stub.GenerateStream if streaming else stub.Generate.future)(
                pb.GenerateRequest(**settings)
            )
            yield
            call.cancel()
    else:
        with contextlib.closing(server.connect()) as connection:
            connection.connect()
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            path = "/v1/completions"
            if api == "tgi":
                grammar = {"type": "regex", "value": "a{4000}"}  # TGI's API has no ignore_eos
                path, settings = (
                    "/",
                    {"inputs": "x", "parameters": {"seed": SLOW, "grammar": grammar}},
                )
            connection.request("POST", path, json.dumps(settings | {"stream": streaming}))
            yield


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("api", ["grpc", "http", "tgi"])
def test_work_stops_within_two_steps_when_the_client_goes_away(server, api, streaming):
    server.wait_idle()
    with open_request(server, api, streaming):
        wait_for(lambda: server.load.kv_tokens_in_use)
        before = server.load.steps
        steps = wait_for(lambda: (now := server.load.steps) > before and now)
    server.wait_idle()
    server.client.generate("x", max_tokens=1)  # one step more, behind any still in flight
    assert server.load.steps <= steps + 2 + 1


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("api", ["grpc", "http"])
def test_a_queued_request_is_dropped_when_its_client_goes_away(server, api, streaming):
    with open_request(server, "grpc", True, prompt="y" * 4000, max_tokens=9, prompt_logprobs=True):
        wait_for(lambda: server.load.running_requests == 1)
        with open_request(server, api, streaming):
            wait_for(lambda: server.load.waiting_requests == 1)
        wait_for(lambda: server.load.waiting_requests == 0)
        assert server.load.running_requests == 1
    server.wait_idle()


def test_a_full_server_refuses_at_once_and_recovers(server):
    with open_request(server, "http", True, n=24):
        wait_for(lambda: server.load.running_requests == 24)
        assert server.http("/v1/completions", {"prompt": "a"})[0] == 429
        with pytest.raises(ShardlineError, match=r"RESOURCE_EXHAUSTED.*--max-concurrent-requests"):
            server.client.generate("a")
    server.wait_idle()
    assert server.http("/v1/completions", {"prompt": "a"})[0] == 200


@pytest.mark.parametrize(
    ("api", "verbose"), [("grpc", {"top_logprobs": 20}), ("http", {"logprobs": 20, "n": 4})]
)
def test_a_reader_that_never_reads_holds_nobody_up(server, api, verbose):
    server.wait_idle()
    steps = server.load.steps
    with open_request(server, api, True, seed=1, max_tokens=2500, **verbose):
        wait_for(lambda: server.load.steps >= steps + 2500)
        server.wait_idle()
        assert len(server.client.generate("a", max_tokens=9, ignore_eos=True).tokens) == 9


def test_a_long_step_is_healthy_and_not_a_hang(tiny):
    with Server.serve(tiny, "--heartbeat-timeout=1.5", faults=True) as server:
        request = {"input": "a", "max_tokens": 1, "seed": LONG_STEP}
        streams = traffic.Streams(server.client, [request])
        wait_for(lambda: server.load.running_requests)
        assert server.health() == 200 and streams.open
        assert len(streams.finish()[0]) == 1 and server.load.recoveries == 0


def test_a_step_result_may_exceed_four_mebibytes(tmp_path):
    models.llama(tmp_path, hidden_size=12, intermediate_size=16, num_hidden_layers=1)
    # X-LoRA's scalings can get there too, but logprobs without their cap are the quickest way.
    (tmp_path / "sitecustomize.py").write_text(
        "from shardline_router.scheduling import scheduler; scheduler._STEP_LOGPROBS = 1 << 30"
    )
    env = {"PYTHONPATH": str(tmp_path)}
    with Server.serve(tmp_path, "--max-batch-prefill-tokens=65536", env=env) as server:
        body = {"prompt": [[5] * 4000] * 12, "echo": True, "logprobs": 20, "max_tokens": 0}
        status, reply = server.http("/v1/completions", body)
        assert status == 200 and server.load.steps == 1
        assert [len(choice["logprobs"]["top_logprobs"]) for choice in reply["choices"]] == [
            4000
        ] * 12
