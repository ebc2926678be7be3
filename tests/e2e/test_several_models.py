"""Several models behind one router, and loading, swapping and unloading them while it serves."""

import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import psutil
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from support import adapters, encoders, models
from support.server import Process, Server, gone, wait_for

ADMIN = {"SHARDLINE_ADMIN_KEY": "admin"}
RERANK = {"query": "a", "documents": ["b", "c"]}


def admin(server, route, key="admin", **body):
    status, _, text = server.fetch(f"/v1/{route}", body, authorization=f"Bearer {key}")
    return status, json.loads(text)


def complete(server, model, max_tokens=8, **fields):
    body = {"model": model, "prompt": "Hi", "max_tokens": max_tokens, "temperature": 0}
    return server.http("/v1/completions", body | {"ignore_eos": True} | fields)


def tokens(server, model, count=8):
    status, reply = complete(server, model, count, return_token_ids=True)
    assert status == 200, reply
    return reply["choices"][0]["token_ids"]


def names(server):
    return [model["id"] for model in server.http("/v1/models")[1]["data"]]


def shards_of(server, name):
    return [shard for shard in server.shards() if f"--log-label={name}" in shard.cmdline()]


def grpc_health(server, name):
    with grpc.insecure_channel(server.address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=name)
        )
    return reply.status == reply.SERVING


def write_config(folder, **settings):
    (folder / "app.yaml").write_text(yaml.safe_dump(settings))
    return f"--config={folder / 'app.yaml'}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(tiny, folder / "first")
    models.llama(folder / "second", num_hidden_layers=1)
    encoders.embedder(folder / "embedder")
    encoders.reranker(folder / "reranker")
    return folder


@pytest.fixture(scope="module")
def app(folder):
    """The chat model comes last, so that no route finds it just by taking the first."""
    listed = [
        {"name": "vectors", "model": "embedder"},
        {"name": "ranker", "model": "reranker"},
        {"name": "chat", "model": "first", "max-model-len": 512},
    ]
    config = write_config(folder, models=listed, speculate=0, model_folder=".", adapter_folder=".")
    env = ADMIN | {"FAULT_STEP_SECONDS": "0.005"}
    with Server.serve(None, config, env=env, faults=True) as server:
        yield server


def test_model_picks_one_and_otherwise_the_task_does(app):
    for name in ("chat", None, "tgi"):
        assert complete(app, name)[1]["model"] == "chat"
    for name in ("vectors", None):
        assert app.http("/v1/embeddings", {"model": name, "input": "a"})[1]["model"] == "vectors"
    assert len(app.http("/v1/rerank", RERANK)[1]["results"]) == 2
    assert app.http("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 2}})[0] == 200
    message = {"max_tokens": 2, "messages": [{"role": "user", "content": "a"}]}
    for route, body in (
        ("/v1/chat/completions", message),
        ("/v1/messages", message),
        ("/v1/responses", {"input": "a", "max_output_tokens": 16}),
    ):
        assert app.http(route, body | {"model": "chat"})[1]["model"] == "chat"
        status, error = app.http(route, body | {"model": "vectors"})
        assert status == 400 and "cannot generate text" in error["error"]["message"]
        status, error = app.http(route, body | {"model": "other"})
        assert status == 404 and "vectors, ranker, chat" in error["error"]["message"]
    assert app.http("/v1/embeddings", {"model": "chat", "input": "a"})[0] == 400
    ids = [app.http("/tokenize", {"model": m, "prompt": "a b"})[1] for m in ("chat", "vectors")]
    assert ids[0]["tokens"] != ids[1]["tokens"]


def test_listings_health_and_the_banner_cover_them_all(app):
    listed = openai.OpenAI(base_url=f"{app.url}/v1", api_key="none").models.list().data
    tasks = {"vectors": "embed", "ranker": "classify", "chat": "generate"}
    assert {model.id: model.task for model in listed} == tasks and listed[2].max_model_len == 512
    info = app.http("/info")[1]
    assert info["model_id"] == "chat" and [m["model_id"] for m in info["models"]] == list(tasks)
    assert app.http("/info?model=vectors")[1]["model_pipeline_tag"] == "feature-extraction"
    for name in tasks:
        assert app.health(f"/health?model={name}") == 200 and grpc_health(app, f"model/{name}")
        wait_for(lambda: f"Serving {name}: " in app.log)  # noqa: B023
    assert app.health("/health?model=other") == 404


def test_metrics_and_log_lines_are_labelled(app):
    before = app.metrics()
    complete(app, "chat", 5)
    complete(app, "other")
    app.fetch("/v1/embeddings", {"input": "a"}, x_request_id="labelled")
    after = app.metrics()
    for series, change in {
        'shardline_generated_tokens_total{model="chat"}': 5,
        'shardline_generated_tokens_total{model="vectors"}': 0,
        'tgi_request_success{model="chat"}': 1,
        'tgi_request_success{model="vectors"}': 1,
        'tgi_request_count{model="ranker"}': 0,
        'tgi_request_count{model=""}': 1,
        'tgi_request_failure{err="validation",model=""}': 1,
    }.items():
        assert after[series] - before.get(series, 0) == change, series
    assert after['shardline_ready_replicas{model="ranker"}'] == 1
    assert "shardline_request_memory_usage_ratio" in after
    families = [f.name for f in text_string_to_metric_families(app.fetch("/metrics")[2])]
    types = [line for line in app.fetch("/metrics")[2].splitlines() if line.startswith("# TYPE")]
    assert len(types) == len(set(types)) and "tgi_queue_size" in families
    wait_for(lambda: "labelled" in app.log)
    (line,) = (line for line in app.log.splitlines() if "request_id=labelled" in line)
    assert " model=vectors " in line and "layers model=chat" in app.log


def test_idle_models_take_no_cpu_from_a_busy_one(app):
    def seconds(processes):
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    assert app.http("/v1/rerank", RERANK)[0] == app.http("/embed", {"inputs": "a"})[0] == 200
    idle = shards_of(app, "vectors") + shards_of(app, "ranker") + [psutil.Process(app.popen.pid)]
    before, start = seconds(idle), time.monotonic()
    tokens(app, "chat", 200)
    assert len(idle) == 3 and seconds(idle) - before < 0.03 + 0.02 * (time.monotonic() - start)
    # Nor are cores set aside for them.
    assert shards_of(app, "chat")[0].cpu_affinity() == psutil.Process().cpu_affinity()


def test_a_refused_load_changes_nothing(app):
    shards = app.shards()
    for body, status, words in [
        ({"model": "second", "name": "chat"}, 409, "ask to replace"),
        ({"model": "../missing", "name": "chat", "replace": True}, 400, "--model-folder"),
        ({"model": "second", "name": "a\nb"}, 400, "letters"),
        ({"model": "second", "shards": ["unix:/a"]}, 400, "starts the shards itself"),
        ({"model": "second", "quantize": "int4"}, 400, "where settings go"),
        ({"model": "second", "flags": {"dtype": "a" * 100_000}}, 400, "16384 characters"),
        ({"model": "second", "flags": {"port": 1}}, 400, "whole server"),
        ({}, 400, "`model` is needed"),
    ]:
        found, reply = admin(app, "load_model", **body)
        assert found == status and words in reply["error"]["message"], reply
    assert admin(app, "load_model", key="wrong", model="second")[0] == 401
    assert admin(app, "unload_model", name="other")[0] == 404
    assert app.shards() == shards and names(app) == ["vectors", "ranker", "chat"]


def test_a_swap_under_16_streams_fails_no_request(app):
    client = openai.OpenAI(base_url=f"{app.url}/v1", api_key="none", max_retries=0)
    old, (old_shard,), finish = tokens(app, "chat", 160), shards_of(app, "chat"), threading.Event()
    successes = app.metrics()['tgi_request_success{model="chat"}']

    def keep_streaming(length):
        replies = []
        while not finish.is_set():
            start = time.monotonic()
            chunks = client.completions.create(
                model="chat", prompt="Hi", max_tokens=length, temperature=0, stream=True,
                extra_body={"ignore_eos": True, "return_token_ids": True},
            )  # fmt: skip
            ids = [id for chunk in chunks for id in chunk.choices[0].token_ids]
            assert len(ids) == length
            replies.append((start, time.monotonic(), ids))
        return replies

    with ThreadPoolExecutor(16) as pool:
        streams = [pool.submit(keep_streaming, 160 - 5 * i) for i in range(16)]
        try:
            wait_for(lambda: app.client.info("chat").load.running_requests >= 8)
            swap = admin(app, "load_model", name="chat", model="second", replace=True)
            swapped = time.monotonic()
            assert swap == (200, {"id": "chat", "task": "generate"})
            wait_for(lambda: gone(old_shard))
        finally:
            finish.set()
        replies = [reply for stream in streams for reply in stream.result()]
    new = tokens(app, "chat", 160)
    assert new[:80] != old[:80]
    for start, _, ids in replies:
        assert ids == new[: len(ids)] or (ids == old[: len(ids)] and start < swapped)
    assert any(end > swapped and ids == old[: len(ids)] for _, end, ids in replies)
    assert any(ids == new[: len(ids)] for _, _, ids in replies)
    assert app.metrics()['tgi_request_success{model="chat"}'] == successes + len(replies) + 1
    assert app.http("/v1/models/chat")[1]["max_model_len"] == 512


def test_an_unloaded_model_is_gone_with_its_shards(app):
    (shard,) = shards_of(app, "ranker")
    assert admin(app, "unload_model", name="ranker") == (200, {"id": "ranker", "deleted": True})
    assert gone(shard) and names(app) == ["vectors", "chat"]
    assert app.http("/v1/rerank", RERANK | {"model": "ranker"})[0] == 404
    assert not grpc_health(app, "model/ranker") and app.health() == 200
    assert not any("ranker" in series for series in app.metrics())


@pytest.mark.full
def test_a_load_that_fails_late_changes_nothing(app, folder):
    shutil.copytree(folder / "first", folder / "broken")
    (folder / "broken/model.safetensors").write_bytes(b"damaged")
    shards, expected = app.shards(), tokens(app, "chat")
    for fields, words in [
        (
            {"model": "broken"},
            "model.safetensors",
        ),  # The shard finds this, and the router the next.
        ({"model": "first", "flags": {"max-model-len": "1M"}}, "the model's context"),
    ]:
        status, reply = admin(app, "load_model", name="chat", replace=True, **fields)
        assert status == 400 and words in reply["error"]["message"]
        assert app.shards() == shards and tokens(app, "chat") == expected


@pytest.mark.full
def test_a_second_model_joins_a_server_of_one_and_each_has_its_adapters(folder):
    adapters.lora(folder / "second", folder / "lora")
    folders = f"--model-folder={folder}", f"--adapter-folder={folder}"
    with Server.serve(folder / "first", "--served-model-name=a", *folders, env=ADMIN) as server:
        first = tokens(server, "a")
        assert server.metrics()["tgi_request_success"] == 1
        assert admin(server, "load_model", model="second", flags={"tp": 2})[0] == 200
        assert server.metrics()['tgi_request_success{model="a"}'] == 1
        assert tokens(server, None) == first != tokens(server, "second")
        lora = {"lora_path": "lora", "model": "second"}
        assert admin(server, "load_lora_adapter", lora_name="a", **lora)[0] == 409
        assert admin(server, "load_lora_adapter", lora_name="tuned", **lora)[0] == 200
        assert server.http("/v1/models/tuned")[1]["parent"] == "second"
        assert tokens(server, "tuned") != tokens(server, "second")

        with ThreadPoolExecutor(1) as pool:
            open_call = pool.submit(tokens, server, "tuned", 3000)
            wait_for(lambda: server.client.info("second").load.running_requests)
            assert admin(server, "unload_model", name="second")[0] == 200
            assert len(open_call.result()) == 3000
        assert admin(server, "unload_model", name="a")[0] == 200
        assert not server.shards() and names(server) == []
        assert server.health() == complete(server, None)[0] == 503
        assert server.health("/health/live") == 200
        assert admin(server, "load_model", name="a")[0] == 200
        assert server.health() == 200 and tokens(server, "a") == first


@pytest.mark.full
def test_a_failed_model_leaves_the_others_serving_and_can_be_loaded_again(folder):
    listed = [{"name": "a", "model": "first"}, {"name": "b", "model": "second"}]
    config = write_config(folder, models=listed, max_restarts=0)
    with Server.serve(None, config, env=ADMIN) as server:
        expected = tokens(server, "a")
        shards_of(server, "a")[0].kill()
        status, reply = complete(server, "a")
        assert status == 503 and "--max-restarts" in reply["error"]["message"]
        assert server.health("/health?model=a") == 503 and not grpc_health(server, "model/a")
        assert server.health() == complete(server, "b")[0] == 200
        assert admin(server, "load_model", name="a", replace=True)[0] == 200
        assert tokens(server, "a") == expected
        for shard in server.shards():
            shard.kill()
        assert server.popen.wait(60) == 1


@pytest.mark.full
def test_a_model_that_cannot_start_stops_the_server_and_is_named(folder):
    listed = [
        {"name": "a", "model": "first"},
        {"name": "b", "model": "second", "max-model-len": "1M"},
    ]
    with Server("serve", None, write_config(folder, models=listed)) as server:
        assert server.popen.wait(180) == 1 and "error: b: --max-total-tokens" in server.log


@pytest.mark.full
def test_a_router_on_its_own_is_given_each_models_shards(folder, stack, tmp_path_factory):
    sockets = tmp_path_factory.mktemp("s")
    at = {name: f"unix:{sockets / name}" for name in ("first", "second", "embedder")}

    def start(name, address=None):
        flags = f"--listen={address or at[name]}", "--threads=1"
        shard = stack.enter_context(Process("shard", folder / name, *flags))
        wait_for(lambda: "is ready on" in shard.log, 180)
        return shard

    listed = [{"model": name, "shards": [at[name]]} for name in ("first", "embedder")]
    config = write_config(
        folder, models=listed, model_folder=".", recovery_timeout=1, heartbeat_timeout=5
    )
    router = stack.enter_context(Server("router", None, config, env=ADMIN))
    first_shard = start("first")
    wait_for(lambda: router.health("/health?model=first") == 200)
    assert router.http("/health")[1]["reason"].startswith("embedder: ")
    start("embedder")
    router.wait_ready()
    first = tokens(router, "first")

    second_shard = start("second")
    swap = {"name": "first", "model": "second", "replace": True}
    assert "`shards` must list" in admin(router, "load_model", **swap)[1]["error"]["message"]
    status, reply = admin(router, "load_model", model="reranker", shards=[at["second"]])
    assert status == 400 and "tokenizer" in reply["error"]["message"]
    assert admin(router, "load_model", **swap, shards=[at["second"]])[0] == 200
    assert tokens(router, "first") != first
    # The shard that was swapped out is free again.
    assert admin(router, "load_model", name="old", model="first", shards=[at["first"]])[0] == 200
    assert tokens(router, "old") == first

    # Other weights at a model's address are refused at first, and then the model starts anew.
    for shard in (first_shard, second_shard):
        shard.popen.kill()
    start("first", at["second"])
    wait_for(lambda: "the model first has failed" in router.log)
    assert router.health() == router.health("/health/live") == 200
    wait_for(lambda: router.health("/health?model=first") == 200)
    assert tokens(router, "first") == first
