"""One server with everything on: a key, TLS, CORS, limits, traces and JSON logs. It is started as
TGI's container would be, by the image's own entry point and through the environment."""

import contextlib
import json
import os
import re
import socket
import ssl
import subprocess
import threading
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from shardline import Client, ShardlineError
from shardline_proto import generation_pb2 as pb
from shardline_proto.generation_pb2_grpc import GenerationStub
from support import oracle
from support.collector import Collector
from support.server import ROOT, Server, run, wait_for

KEY, ORIGIN = "Open-Sesame", "https://app.example"
BODY = {"prompt": "a private matter", "max_tokens": 5, "ignore_eos": True}


@pytest.fixture(scope="module")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module")
def server(tiny, collector, tmp_path_factory):
    at = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=a -addext"
    subprocess.run([*command.split(), "subjectAltName=IP:127.0.0.1"], cwd=at, check=True)
    image = (ROOT / "Dockerfile").read_text().split("AS all-in-one\n")[1]
    env = dict(re.findall(r"(\w+)=(\S+)", re.search(r"^ENV .*", image, re.MULTILINE)[0]))
    assert (env["PORT"], env["SHARDLINE_FALLBACK_HOSTNAME"]) == ("80", "0.0.0.0")
    entry, flags = (
        json.loads(re.search(f"{word} (.*)", image)[1]) for word in ("ENTRYPOINT", "CMD")
    )
    assert entry == ["shardline", "serve"]
    env |= {
        "HOSTNAME": "0f3a9c", "NUM_SHARD": "2", "SHARDED": "true", "API_KEY": KEY,
        "CORS_ALLOW_ORIGIN": f"https://other.example,{ORIGIN}", "OTLP_ENDPOINT": collector.address,
        "MAX_INPUT_LENGTH": "3000", "MAX_BATCH_TOTAL_TOKENS": "8192", "MAX_BATCH_SIZE": "2",
        "MAX_STOP_SEQUENCES": "6", "MAX_TOP_N_TOKENS": "30", "MAX_CLIENT_BATCH_SIZE": "3",
        "MAX_BEST_OF": "3", "PAYLOAD_LIMIT": "100000", "ENABLE_PREFILL_LOGPROBS": "true",
        "PREFIX_CACHING": "0", "LOG_LEVEL": "info,text_generation_router=debug", "QUANTIZE": "",
    }  # fmt: skip
    flags += [
        f"--tls-cert={at}/cert", f"--tls-key={at}/key", "--idle-timeout=2", "--trust-remote-code",
        "--waiting-served-ratio", "1.2", "--cuda-graphs=0", "--max-batch-prefill-tokens=131072",
    ]  # fmt: skip
    with Server.serve(tiny, *flags, env=env, key=KEY, trust=at / "cert") as running:
        yield running


@pytest.fixture
def channel(server):
    trust = grpc.ssl_channel_credentials(server.trust.read_bytes())
    with grpc.secure_channel(server.address, trust, [("grpc.http2.bdp_probe", 0)]) as channel:
        yield channel


def records(server):
    return [json.loads(line) for line in server.log.splitlines()]


def test_tgis_flags_and_variables_take_effect(server, tiny):
    info = server.client.info()
    assert (info.num_shard, info.limits.max_input_tokens, info.limits.kv_cache_tokens) == (
        2,
        3000,
        8192,
    )
    assert {"0.0.0.0"} == {
        record["http"].split(":")[0] for record in records(server) if "http" in record
    }
    assert "--waiting-served-ratio is ignored" in server.log
    assert [server.client.generate([5] * 40, max_tokens=1).usage.cached_tokens for _ in "12"] == [
        0,
        0,
    ]

    def status(**changes):
        return server.http("/v1/completions", BODY | changes)[0]

    assert [status(stop=list("abcdefg"[:n])) for n in (6, 7)] == [200, 400]
    assert [status(prompt=["a"] * n) for n in (3, 4)] == [200, 400]
    assert [status(best_of=n) for n in (3, 4)] == [200, 400]
    assert [status(logprobs=n) for n in (30, 31)] == [200, 400]
    assert [status(user="x" * n) for n in (99_000, 100_000)] == [200, 413]
    with pytest.raises(ShardlineError, match="RESOURCE_EXHAUSTED"):
        server.client.generate("x" * 100_000)

    parameters = {"decoder_input_details": True, "max_new_tokens": 1, "top_n_tokens": 30}
    prefill = server.http("/generate", {"inputs": "the list", "parameters": parameters})[1][
        "details"
    ]["prefill"]
    truth = oracle.logprobs(oracle.cached(tiny), [token["id"] for token in prefill])
    assert prefill[0]["logprob"] is None and set(prefill[0]) == {"id", "text", "logprob"}
    oracle.assert_close([token["logprob"] for token in prefill[1:]], truth, 0.003)


def test_a_higher_priority_request_preempts_a_full_batch(server):
    before = server.load.preemptions
    with contextlib.closing(
        server.client.stream("a", n=3, max_tokens=4000, ignore_eos=True)
    ) as batch:
        next(batch)
        assert server.http("/v1/completions", BODY | {"priority": -1})[0] == 200
        assert server.client.generate("a", max_tokens=1, priority=-1).tokens
        load = server.load
    assert load.running_requests + load.waiting_requests == 3 and load.preemptions > before
    assert server.metrics()["shardline_preemptions_total"] == load.preemptions
    server.wait_idle()


def test_the_api_key_guards_generation_but_not_health(server, channel):
    for wrong in ("", "Bearer", "Bearer open", f"Basic {KEY}", "Bearer \xe9"):
        assert server.fetch("/generate", {"inputs": "a"}, authorization=wrong)[::2] == (401, "")
        for path, body in (("/v1/completions", BODY), ("/v1/models", None)):
            status, _, text = server.fetch(path, body, authorization=wrong)
            assert (status, json.loads(text)["error"]["type"]) == (401, "authentication_error")
    assert server.fetch("/v1/completions", BODY, authorization=f"bEARER {KEY}")[0] == 200
    for path in ("/", "/health", "/info", "/metrics", "/docs", "/playground"):
        assert server.fetch(path, authorization="")[0] == 200

    with Client(server.address, api_key="open", tls=server.trust.read_bytes()) as stranger:
        for call in (
            stranger.generate,
            stranger.tokenize,
            stranger.stream,
            lambda _: stranger.info(),
        ):
            with pytest.raises(ShardlineError, match="UNAUTHENTICATED"):
                next(call("a"))
    health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING
    assert not any(KEY in " ".join(child.cmdline()) for child in server.children())


def test_both_ports_speak_only_tls(server):
    with (
        pytest.raises(ShardlineError, match="UNAVAILABLE"),
        Client(server.address, api_key=KEY) as plain,
    ):
        plain.info()
    assert run("health", f"--router=127.0.0.1:{server.port}").returncode == 1
    assert run("health", f"--router=https://127.0.0.1:{server.port}").returncode == 0
    flags = f"--address={server.address}", f"--tls-ca={server.trust}", "--max-tokens=2"
    assert run("generate", "a", *flags, env=os.environ | {"SHARDLINE_API_KEY": KEY}).returncode == 0


def test_cors(server):
    def allowed(origin):
        asked = {
            "access_control_request_method": "POST",
            "access_control_request_headers": "authorization",
        }
        before = server.fetch(
            "/generate", method="OPTIONS", origin=origin, authorization="", **asked
        )
        after = server.fetch("/v1/completions", BODY, origin=origin)
        return [reply[1]["access-control-allow-origin"] for reply in (before, after)]

    assert (allowed(ORIGIN), allowed("https://evil.example")) == ([ORIGIN] * 2, [None] * 2)


def test_idle_connections_and_huge_headers_are_cut_off(server, stack):
    def opened(data):
        context = ssl.create_default_context(cafile=server.trust)
        raw = socket.create_connection((server.host, server.port), timeout=30)
        connection = stack.enter_context(context.wrap_socket(raw, server_hostname=server.host))
        connection.sendall(data)
        return connection

    post = f"POST /generate HTTP/1.1\r\nauthorization: Bearer {KEY}\r\ncontent-length: 9\r\n\r\n{{"
    ends = []
    for connection in list(
        map(
            opened,
            [
                b"",
                b"GET / HT",
                post.encode(),
                b"GET / HTTP/1.1\r\n\r\n",
                b"GET / HTTP/1.1\r\na: " + b"x" * 65600,
            ],
        )
    ):
        ends.append(connection.makefile("rb").read()[9:12])
    assert ends == [b"", b"", b"", b"200", b"400"]


def test_endless_trailers_and_a_call_without_a_message(server, channel):
    with contextlib.closing(server.connect()) as connection:
        connection.send(b"POST /chat_tokenize HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\n")
        connection.send(b"a: b\r\n" * 11000)
        assert b"Headers may have" in connection.sock.makefile("rb").read()
    never = threading.Event()
    with pytest.raises(grpc.RpcError, match="no message came"):
        channel.stream_unary("/shardline.v1.Generation/Generate")(
            iter(never.wait, True), timeout=60, metadata=[("authorization", f"Bearer {KEY}")]
        )
    never.set()


def test_a_reader_that_stalls_is_dropped(server, channel, stack):
    request = pb.GenerateRequest(prompt="a", max_tokens=2000, top_logprobs=30, ignore_eos=True)
    metadata = ("authorization", f"Bearer {KEY}"), ("x-request-id", "stalled-grpc")
    call = GenerationStub(channel).GenerateStream(request, metadata=metadata)
    stack.callback(call.cancel)
    connection = stack.enter_context(contextlib.closing(server.connect()))
    body = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 30}
    body |= {"stream": True, "ignore_eos": True, "n": 8}
    headers = {"authorization": f"Bearer {KEY}", "x-request-id": "stalled-http"}
    connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)

    def outcomes():
        return [
            record["outcome"]
            for record in records(server)
            if "stalled" in record.get("request_id", "")
        ]

    assert wait_for(lambda: len(outcomes()) == 2 and outcomes(), 120) == ["cancelled"] * 2
    server.wait_idle()


@pytest.mark.parametrize("api", ["http", "grpc"])
def test_one_trace_runs_from_the_caller_to_each_shard(server, collector, channel, api):
    trace, caller = os.urandom(16).hex(), "b7ad6b7169203331"
    parent = f"00-{trace}-{caller}-01"
    if api == "http":
        server.fetch("/v1/completions", BODY, traceparent=parent)
    else:
        metadata = ("authorization", f"Bearer {KEY}"), ("traceparent", parent)
        GenerationStub(channel).Generate(pb.GenerateRequest(**BODY), metadata=metadata)
    spans = wait_for(lambda: len(found := collector.of(trace)) >= 8 and found)
    (root,) = [span for span in spans if span.parent == caller]
    phases = sorted((span for span in spans if span.parent == root.id), key=lambda span: span.start)
    assert [(s.name, s.service) for s in phases] == [
        (n, "shardline") for n in ("queue", "prefill", "decode")
    ]
    length = len(server.client.tokenize(BODY["prompt"]).tokens)
    for phase, tokens in zip(phases[1:], (length, 4), strict=True):
        below = [span for span in spans if span.parent == phase.id]
        assert {(s.name, s.service) for s in below} == {(f"shard {phase.name}", "shardline-shard")}
        work = [
            (s.attributes["shardline.shard.rank"], s.attributes["shardline.shard.tokens"])
            for s in below
        ]
        assert sorted(work) == [(0, tokens), (1, tokens)]
        assert all(root.start < span.start < root.end for span in below)
    wanted = {"operation.name": "text_completion", "request.model": server.model}
    wanted |= {
        "usage.input_tokens": length,
        "usage.output_tokens": 5,
        "response.finish_reasons": ["length"],
    }
    assert {name: root.attributes[f"gen_ai.{name}"] for name in wanted} == wanted
    assert "private" not in repr(spans) and trace in server.log


def test_spans_over_http(collector):
    from shardline_proto import tracing

    provider = tracing.provider(collector.url, "by-http")
    provider.get_tracer("test").start_span("one").end()
    provider.shutdown()
    assert [span.name for span in collector.spans if span.service == "by-http"] == ["one"]


def test_logs_are_json_with_request_ids_and_no_text(server):
    named = server.fetch("/v1/completions", BODY, x_request_id="mine-1")
    odd = server.fetch("/v1/completions", BODY | {"guided_regex": "private("}, x_request_id='"} x')
    assert (named[1]["x-request-id"], json.loads(named[2])["id"]) == ("mine-1", "cmpl-mine-1")
    assert "private" in odd[2] and re.fullmatch("[0-9a-f]{24}", odd[1]["x-request-id"])
    wait_for(lambda: odd[1]["x-request-id"] in server.log)  # it is logged after it is answered
    by_id = {record.get("request_id"): record for record in records(server)}
    assert (by_id["mine-1"]["outcome"], by_id["mine-1"]["generated_tokens"]) == ("ok", 5)
    assert by_id[odd[1]["x-request-id"]]["outcome"] == "invalid"
    assert "private" not in server.log and KEY not in server.log


def test_metrics(server):
    server.wait_idle()
    time.sleep(0.1)  # for steps that were in flight
    before = server.metrics()
    server.http("/v1/completions", BODY | {"prompt": [7] * 40, "n": 2})
    server.http("/generate", {"inputs": ""})
    after = server.metrics()
    wanted = {
        "tgi_request_count": 2, "tgi_request_success": 1, "tgi_request_duration_count": 1,
        'tgi_request_failure{err="validation"}': 1, "tgi_request_input_length_sum": 80,
        "tgi_request_generated_tokens_sum": 10, "tgi_batch_next_size_sum": 2,
        'tgi_batch_inference_success{method="prefill"}': 1,
        'tgi_batch_forward_duration_count{method="decode"}': 4,
        "shardline_time_to_first_token_seconds_count": 2, "shardline_generated_tokens_total": 10,
        "shardline_time_between_tokens_seconds_count": 8, "shardline_prefix_hit_tokens_total": 32,
    }  # fmt: skip
    assert {name: after[name] - before.get(name, 0) for name in wanted} == wanted
    assert (after["tgi_batch_max_total_tokens"], after["shardline_kv_usage_ratio"]) == (8192, 0)
    assert 'tgi_request_input_length_bucket{le="30.0"}' in after

    text = server.fetch("/metrics")[2]
    assert {family.type for family in text_string_to_metric_families(text)} == {
        "counter",
        "gauge",
        "histogram",
    }
    dashboard = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())
    queries = " ".join(query["expr"] for panel in dashboard["panels"] for query in panel["targets"])
    used = set(re.findall(r"\b(?:tgi|shardline)_\w+", queries))
    assert len(used) > 10 and used <= {name.partition("{")[0] for name in after}
