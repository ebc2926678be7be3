"""Named API keys, through OpenAI's client, plain HTTP and gRPC."""

import base64
import contextlib
import hashlib
import io
import json
import time

import grpc
import openai
import pytest
import yaml
from google.rpc import error_details_pb2, status_pb2
from prometheus_client.parser import text_string_to_metric_families

from shardline import Client, ShardlineError
from shardline_proto import generation_pb2 as pb
from shardline_proto.generation_pb2_grpc import GenerationStub
from support import encoders, vision
from support.collector import Collector
from support.server import SLOW, Server, run, wait_for

MODEL = "sees"
KEYS = [
    {"name": "alice", "key": ["secret-alice", "secret-alice-next"]},
    {"name": "bob", "key_sha256": hashlib.sha256(b"secret-bob").hexdigest()},
    {"name": "carol", "key": "secret-carol", "max_open_requests": 1},
]
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A vision model and an embedder. A config file names the keys, beside --api-key."""
    folder = tmp_path_factory.mktemp("keys")
    for name in (MODEL, "embed"):
        (folder / name).mkdir()
    vision.write("idefics3", folder / MODEL)
    encoders.embedder(folder / "embed")
    keys_file, config = folder / "keys.yaml", folder / "app.yaml"
    keys_file.write_text(yaml.safe_dump({"keys": KEYS, "metrics_key": "secret-metrics"}))
    models = [{"model": f"./{name}", "name": name} for name in (MODEL, "embed")]
    config.write_text(yaml.safe_dump({"api-keys-file": "keys.yaml", "models": models}))
    with Collector() as collector:
        flags = (
            f"--config={config}", "--api-key=secret-default", "--response-store-mb=1",
            "--json-output", f"--otlp-endpoint={collector.address}",
        )  # fmt: skip
        env = {"OTEL_BSP_SCHEDULE_DELAY": "100"}
        with Server.serve(None, *flags, key="secret-default", faults=True, env=env) as running:
            running.keys_file, running.collector = keys_file, collector
            yield running
            assert "secret-" not in running.log


def sdk(server, name, max_retries=0):
    key = f"secret-{name}"
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=max_retries)


def rpc(server, name):
    return Client(server.address, api_key=f"secret-{name}")


def fetch(server, name, path, body=None):
    return server.fetch(path, body, authorization=f"Bearer secret-{name}")


def usage(server, name):
    """The key's series, by the middle of their names, and its counts of calls by outcome."""
    families = text_string_to_metric_families(fetch(server, "metrics", "/metrics")[2])
    return {
        sample.labels.get("outcome")
        or sample.name.removeprefix("shardline_key_").removesuffix("_total"): sample.value
        for family in families
        for sample in family.samples
        if sample.labels.get("key") == name and "le" not in sample.labels
    }


@contextlib.contextmanager
def measuring(server, name):
    """Yields a dict, which afterwards has what the block added to the key's series."""

    def settled():
        return (now := usage(server, name))["open_requests"] == 0 and now

    added, before = {}, wait_for(settled)
    yield added
    after = wait_for(settled)
    added |= {series: value - before.get(series, 0) for series, value in after.items()}


@contextlib.contextmanager
def open_stream(server, name):
    """A call that has its first token, and would go on for long."""
    with sdk(server, name) as api:
        extra = {"ignore_eos": True}
        with api.completions.create(
            model=MODEL, prompt=[5] * 7, max_tokens=400, seed=SLOW, stream=True, extra_body=extra
        ) as stream:
            next(stream)
            yield stream


def cached_tokens(server, api, name, text, salt):
    messages, extra = [{"role": "user", "content": text}], {"cache_salt": salt} if salt else {}
    settings = {"model": MODEL, "extra_body": extra}
    if api == "grpc":
        with rpc(server, name) as client:
            return client.generate(text, max_tokens=1, **extra).usage.cached_tokens
    if api == "messages":
        body = {"model": MODEL, "messages": messages, "max_tokens": 1} | extra
        reply = server.fetch("/v1/messages", body, x_api_key=f"secret-{name}", authorization="")
        return json.loads(reply[2])["usage"]["cache_read_input_tokens"]
    if api == "tgi":  # Its replies do not say.
        with measuring(server, name.removesuffix("-next")) as added:
            fetch(server, name, "/generate", {"inputs": text, "parameters": {"max_new_tokens": 1}})
        return added["cached_tokens"]
    with sdk(server, name) as client:
        if api == "responses":
            reply = client.responses.create(input=text, max_output_tokens=1, **settings)
            return reply.usage.input_tokens_details.cached_tokens
        if api == "chat":
            reply = client.chat.completions.create(messages=messages, max_tokens=1, **settings)
        else:
            reply = client.completions.create(prompt=text, max_tokens=1, **settings)
        return reply.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("api", ["completions", "chat", "responses", "messages", "tgi", "grpc"])
def test_no_key_sees_the_prefixes_of_another(server, api):
    def cached(name, salt=None):
        return cached_tokens(server, api, name, f"{api} has a private prompt. " * 10, salt)

    salts = [None] if api == "tgi" else [None, "same", "alice", '["alice", ""]']
    for salt in salts:
        assert cached("alice", salt) == 0
    for salt in salts:
        assert cached("alice-next", salt) > 0
        assert cached("bob", salt) == cached("default", salt) == 0


def test_no_key_sees_the_images_of_another(server):
    file = io.BytesIO()
    vision.picture(40, 30).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"

    def tiles_encoded(name, text):
        series = f'shardline_encoded_tiles_total{{model="{MODEL}"}}'
        content = [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": url}}]
        before = server.metrics()[series]
        with sdk(server, name) as api:
            messages = [{"role": "user", "content": content}]
            api.chat.completions.create(model=MODEL, messages=messages, max_tokens=1)
        return server.metrics()[series] - before

    first = tiles_encoded("alice", "one")
    assert first > 0 and tiles_encoded("alice", "two") == 0 and tiles_encoded("bob", "one") == first


def test_a_stored_response_is_its_keys_alone(server):
    short = {"model": MODEL, "max_output_tokens": 2, "extra_body": {"ignore_eos": True}}
    with sdk(server, "alice") as alice, sdk(server, "bob") as bob:
        id = alice.responses.create(input="mine", **short).id
        reference = [
            {"type": "item_reference", "id": alice.responses.input_items.list(id).data[0].id}
        ]
        uses = [
            lambda api: api.responses.retrieve(id),
            lambda api: api.responses.input_items.list(id),
            lambda api: api.responses.create(input="and", previous_response_id=id, **short),
            lambda api: api.responses.create(input=reference, **short),
            lambda api: api.responses.input_tokens.count(input="and", previous_response_id=id),
            lambda api: api.responses.delete(id),
        ]
        for use in uses:
            with pytest.raises(openai.NotFoundError, match="is not stored"):
                use(bob)

        large = {"padding": "x" * 200_000}  # Ten of these fill the store twice over.
        flood = [bob.responses.create(input="a", metadata=large, **short) for _ in range(10)]
        with pytest.raises(openai.NotFoundError):
            bob.responses.retrieve(flood[0].id)
        assert bob.responses.retrieve(flood[-1].id)
    with sdk(server, "alice-next") as rotated:
        for use in uses:
            use(rotated)


def test_every_api_tells_a_refused_call_when_to_come_back(server):
    calls = {
        "/v1/completions": {"prompt": "a"},
        "/v1/chat/completions": {"messages": HELLO, "stream": True},
        "/v1/responses": {"input": "a"},
        "/v1/messages": {"model": MODEL, "messages": HELLO, "max_tokens": 1},
        "/v1/embeddings": {"input": "a"},
        "/embed": {"inputs": "a"},
        "/generate": {"inputs": "a"},
    }
    with measuring(server, "carol") as added, open_stream(server, "carol"):
        assert usage(server, "carol")["open_requests"] == 1
        for path, body in calls.items():
            status, headers, text = fetch(server, "carol", path, body)
            assert status == 429 and "max_open_requests is 1" in text
            assert 1 <= int(headers["retry-after"]) <= 60

        with (
            grpc.insecure_channel(server.address) as channel,
            pytest.raises(grpc.RpcError) as error,
        ):
            key = [("authorization", "Bearer secret-carol")]
            GenerationStub(channel).Generate(pb.GenerateRequest(prompt="a"), metadata=key)
        trailers, retry = dict(error.value.trailing_metadata()), error_details_pb2.RetryInfo()
        status = status_pb2.Status.FromString(trailers["grpc-status-details-bin"])
        assert error.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert any(detail.Unpack(retry) for detail in status.details)
        assert retry.retry_delay.ToMilliseconds() == int(trailers["grpc-retry-pushback-ms"]) >= 500

        assert fetch(server, "bob", "/embed", {"inputs": "a"})[0] == 200
        assert "retry-after" not in fetch(server, "carol", "/v1/completions", {})[1]
    assert (added["overloaded"], added["invalid"], added["cancelled"]) == (len(calls) + 1, 1, 1)
    assert added["prompt_tokens"] == 7 and added["generated_tokens"] >= 1


def test_openais_client_waits_as_long_as_it_is_told(server, monkeypatch):
    waits = []
    with measuring(server, "carol"), open_stream(server, "carol") as stream:

        def sleep(seconds):
            monkeypatch.undo()
            waits.append(seconds)
            stream.close()
            wait_for(lambda: not usage(server, "carol")["open_requests"])

        with sdk(server, "carol", max_retries=1) as api:
            monkeypatch.setattr(time, "sleep", sleep)
            assert api.completions.create(model=MODEL, prompt="a", max_tokens=1).choices
    # By itself it would wait at most half a second.
    assert len(waits) == 1 and waits[0] > 0.9


def test_a_grpc_retry_policy_obeys_the_pushback(server):
    policy = {
        "maxAttempts": 5, "initialBackoff": "1000s", "maxBackoff": "1000s", "backoffMultiplier": 1,
        "retryableStatusCodes": ["RESOURCE_EXHAUSTED"],
    }  # fmt: skip
    config = json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": policy}]})
    request = pb.GenerateRequest(prompt="a", max_tokens=1)
    with (
        measuring(server, "carol") as added,
        grpc.insecure_channel(server.address, [("grpc.service_config", config)]) as channel,
    ):
        with open_stream(server, "carol"):
            headers = [("authorization", "Bearer secret-carol"), ("x-request-id", "pushed-back")]
            reply = GenerationStub(channel).Generate.future(request, 120, headers)
            # The attempts may last only 2 s, and a scrape can take longer on a loaded machine.
            wait_for(lambda: "pushed-back" in server.log)
        assert reply.result().tokens
    assert added["overloaded"] >= 1


def test_usage_is_counted_by_name(server):
    settings = {"model": MODEL, "prompt": [7] * 40, "max_tokens": 3}
    with (
        measuring(server, "bob") as neighbour,
        measuring(server, "alice") as added,
        sdk(server, "alice") as api,
        rpc(server, "alice-next") as client,
    ):
        api.completions.create(**settings, n=2, extra_body={"ignore_eos": True})
        list(client.stream([7] * 40, max_tokens=4, ignore_eos=True))
        embedded = api.embeddings.create(model="embed", input=["the cat", "a"]).usage.prompt_tokens
        client.tokenize("not counted")
    assert added.pop("time_to_first_token_seconds_sum") > 0
    assert {series: value for series, value in added.items() if value} == {
        "ok": 3,
        "prompt_tokens": 80 + embedded,
        "cached_tokens": 32,
        "generated_tokens": 10,
        "time_to_first_token_seconds_count": 2,
    }
    assert not any(neighbour.values())


def test_only_the_metrics_key_shows_usage_and_it_opens_nothing_else(server):
    for name in ("alice", "default", "stranger"):
        status, _, text = fetch(server, name, "/metrics")
        assert status == 200 and "tgi_queue_size" in text and "bob" not in text
    assert fetch(server, "metrics", "/v1/models")[0] == 401


def test_the_log_and_the_trace_name_the_key(server):
    trace = "ab" * 16
    headers = {"x_api_key": "secret-bob", "traceparent": f"00-{trace}-{'cd' * 8}-01"}
    server.fetch("/v1/completions", {"prompt": "a", "max_tokens": 1}, **headers)
    line = wait_for(lambda: [line for line in server.log.splitlines() if trace in line])[0]
    assert json.loads(line)["key"] == "bob"
    spans = wait_for(lambda: [s for s in server.collector.of(trace) if s.name.startswith("POST")])
    assert spans[0].attributes["shardline.key"] == "bob"


def test_a_key_is_added_and_revoked_while_serving(server):
    original = server.keys_file.read_text()
    added = original.replace("keys:\n", "keys:\n- {name: dave, key: secret-dave}\n")
    with contextlib.closing(server.connect()) as connection, rpc(server, "dave") as client:

        def status():
            connection.request("GET", "/v1/models", headers={"x-api-key": "secret-dave"})
            (reply := connection.getresponse()).read()
            return reply.status

        assert status() == 401
        socket = connection.sock
        server.keys_file.write_text(added)
        wait_for(lambda: status() == 200)
        assert client.generate("a", max_tokens=1).tokens and usage(server, "dave")["ok"] == 1

        with open_stream(server, "dave") as stream:
            server.keys_file.write_text(original)
            wait_for(lambda: status() == 401)
            assert connection.sock is socket and usage(server, "dave") == {}
            with pytest.raises(ShardlineError, match="UNAUTHENTICATED"):
                client.generate("a")
            assert server.load.running_requests == 1 and next(stream)  # An open call goes on.


def test_a_router_with_no_keys_left_admits_nobody(tiny, tmp_path):
    (file := tmp_path / "keys.json").write_text('{"keys": [{"name": "a", "key": "secret-a"}]}')
    flags = f"--api-keys-file={file}", f"--shards=unix:{tmp_path}/absent"
    with Server("router", tiny, *flags) as router:
        wait_for(router.health)
        for path, body in (
            ("/v1/completions", {"prompt": "a"}),
            ("/generate_stream", {"inputs": "a"}),
        ):
            status, headers, _ = fetch(router, "a", path, body)
            assert (status, headers["retry-after"], headers["connection"]) == (503, "1", "close")
        assert 'outcome="unavailable"' in router.fetch("/metrics")[2]  # It has no `metrics_key`.
        assert router.http("/openapi.json")[1]["paths"]["/generate"]["post"]["security"]

        file.write_text('{"keys": []}')
        wait_for(lambda: fetch(router, "a", "/v1/models")[0] == 401)
        assert router.fetch("/v1/models")[0] == 401
        with pytest.raises(ShardlineError, match="UNAUTHENTICATED"):
            router.client.info()


def test_a_bad_file_stops_serve_before_any_download(tmp_path):
    (file := tmp_path / "keys.yaml").write_text("keys:\n- name: a\n  kye: secret-a\n")
    result = run("serve", "--model-id=./absent", f"--api-keys-file={file}")
    assert result.returncode == 1 and "secret-a" not in result.stderr
    assert "keys.yaml:3: entry 1: unknown field; did you mean `key`?" in result.stderr
