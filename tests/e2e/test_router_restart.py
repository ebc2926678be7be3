"""`serve` starts a new router when one dies, with all that the old one served."""

import json
import re
import shutil
import socket

import psutil
import pytest

from shardline import Client
from support import adapters, models, traffic
from support.host import Host, open_streams
from support.server import SLOW, Process, Server, gone, wait_for

ADMIN = {"SHARDLINE_ADMIN_KEY": "admin"}


def kill_router(server):
    router = server.router()
    router.kill()
    wait_for(lambda: gone(router))


def restart_router(server):
    before = server.log.count("the router is serving again")
    kill_router(server)
    wait_for(lambda: server.log.count("the router is serving again") > before)


def admin(server, route, **body):
    status, _, text = server.fetch(f"/v1/{route}", body, authorization="Bearer admin")
    assert status == 200, text


def replies(server):
    """What each model and adapter answers."""
    names = [model["id"] for model in server.http("/v1/models")[1]["data"]]
    body = {"prompt": "Hi", "max_tokens": 4, "temperature": 0, "logprobs": 1}
    found = {name: server.http("/v1/completions", body | {"model": name})[1] for name in names}
    return {name: reply["choices"][0]["logprobs"] for name, reply in found.items()}


def test_a_stream_and_the_adapters_outlive_the_router_and_the_shards_stay(tiny, tmp_path):
    for name in ("listed", "loaded", "unloaded", "changed", "removed"):
        adapters.lora(tiny, tmp_path / name)
    listed = ",".join(f"{name}={tmp_path / name}" for name in ("listed", "unloaded"))
    flags = f"--lora-adapters={listed}", f"--adapter-folder={tmp_path}", "--served-model-name=base"
    with Server.serve(tiny, *flags, env=ADMIN, faults=True) as server:
        for name in ("loaded", "changed", "removed"):
            admin(server, "load_lora_adapter", lora_name=name, lora_path=name)
        admin(server, "unload_lora_adapter", lora_name="unloaded")
        expected, shards = replies(server), server.shards()
        config = tmp_path / "changed/adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 1}))
        shutil.rmtree(tmp_path / "removed")

        options = {"seed": SLOW, "max_tokens": 10, "ignore_eos": True}
        undisturbed = traffic.trace(list(server.client.stream("a", **options)))
        stream = server.client.stream("a", **options)
        first = next(stream)
        kill_router(server)
        assert traffic.trace([first, *stream]) == undisturbed

        assert "the router was killed by SIGKILL" in server.log and server.shards() == shards
        assert replies(server) == {name: expected[name] for name in ("base", "listed", "loaded")}
        assert "'changed' is left out" in server.log and "'removed' is left out" in server.log
        assert server.metrics()["tgi_request_success"] == 4  # one was the resumed stream


def test_a_port_that_the_system_chose_is_kept_until_the_restarts_are_used_up(tiny):
    flags = f"--model-id={tiny}", "--port=0", "--grpc-port=0", "--max-restarts=2", "--threads=1"
    with Process("serve", *flags) as server:
        port = int(wait_for(lambda: re.search(r"gRPC  127.0.0.1:(\d+)", server.log), 180)[1])
        children = server.children()
        restart_router(server)
        with Client(f"127.0.0.1:{port}") as client:
            assert client.generate("a", max_tokens=1).tokens  # which resets the count

        server_process = psutil.Process(server.popen.pid)
        server_process.suspend()  # so that the port is taken before a new router comes
        kill_router(server)
        with socket.create_server(("127.0.0.1", port)):
            server_process.resume()
            assert server.popen.wait(90) == 1 and all(map(gone, children))
        last = server.log.splitlines()[-1]
        assert "cannot listen" in last and "--max-restarts (2) is used up" in last
        assert server.log.count("restarting it") == 3


@pytest.mark.full
def test_the_models_are_those_that_the_admin_api_left(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path / "first")
    models.llama(tmp_path / "second", num_hidden_layers=1)
    flags = f"--model-folder={tmp_path}", "--served-model-name=a"
    with Server.serve(tmp_path / "first", *flags, env=ADMIN) as server:
        admin(server, "load_model", name="b", model="first")
        admin(server, "load_model", name="a", model="second", replace=True)
        expected = replies(server)
        assert list(expected) == ["a", "b"] and expected["a"] != expected["b"]
        restart_router(server)
        wait_for(
            lambda: server.health("/health?model=a") == server.health("/health?model=b") == 200
        )
        assert list(replies(server).items()) == list(expected.items())
        assert len(server.shards()) == 2
        assert server.metrics()['tgi_request_success{model="b"}'] == 1

        for name in expected:
            admin(server, "unload_model", name=name)
        kill_router(server)
        wait_for(lambda: server.health() == 503)
        admin(server, "load_model", name="b", model="first")
        assert replies(server) == {"b": expected["b"]}


@pytest.mark.full
def test_streams_outlive_a_router_that_ends_on_a_bug(tiny):
    requests = traffic.requests(3, max_tokens=400)
    with Host(tiny) as host, host.serve("--speculate=0") as server:
        undisturbed = traffic.one_by_one(server.client, requests)
        with open_streams(host, server, requests) as streams:
            (host.folder / "router-bug").touch()
            wait_for(lambda: "the router is serving again" in server.log)
        assert streams.finish() == undisturbed and "a bug" in server.log
        assert "ResumeStream" in server.log
