"""Installs into new environments, outside the checkout."""

import json
import re
import subprocess
import sys
import tomllib

import pytest

from support import models, traffic
from support.checkout import copy_checkout
from support.collector import Collector
from support.server import ROOT, Process, Server, free_port, wait_for

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]


@pytest.fixture
def venv(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    return tmp_path / "venv/bin"


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_a_plain_install_serves(venv, tmp_path, tiny, way):
    target = f"git+file://{ROOT}"
    if way == "wheel":
        subprocess.run(
            [venv / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True
        )
        (target,) = tmp_path.glob("shardline-*.whl")
    subprocess.run(
        [venv / "pip", "install", "--constraint", ROOT / "constraints.txt", target], check=True
    )
    with Server.serve(tiny, program=[venv / "shardline"], cwd=tmp_path) as server:
        assert server.client.info().kernels.startswith("cpu/")
        assert len(server.client.generate("Hello", max_tokens=4, ignore_eos=True).tokens) == 4


def test_make_serve_answers_from_a_fresh_checkout(tmp_path, tiny, stack):
    port = free_port()
    variables = f"MODEL={tiny}", f"ARGS=--port={port} --grpc-port=0", "TORCH_CPU_INDEX="
    checkout = copy_checkout(tmp_path)
    make = stack.enter_context(Process("serve", *variables, program=["make"], cwd=checkout))
    stack.callback(lambda: [child.terminate() for child in make.children()])
    wait_for(lambda: "Serving" in make.log or make.popen.poll() is not None, 1500)
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4})
    curl = "curl", "-sf", f"127.0.0.1:{port}/v1/chat/completions", "-d", body
    assert json.loads(subprocess.check_output(curl))["usage"]["completion_tokens"]
    installed = subprocess.check_output([checkout / ".venv/bin/pip", "freeze"], text=True)
    assert not re.search(r"(?m)^(mypy|playwright|pytest|transformers)==", installed)


def test_the_lowest_versions_that_pyproject_allows_build_and_serve(venv, tmp_path, tiny, stack):
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    bounds = pyproject["build-system"]["requires"] + pyproject["project"]["dependencies"]
    assert all(">=" in bound for bound in bounds)
    # Pin them exactly: a resolver asked for the lowest versions would skip a bound that fails.
    lowest = [bound.replace(">=", "==") for bound in bounds]
    install = [sys.executable, "-m", "uv", "pip", "install", "--no-config", "--no-cache"]
    install.append(f"--python={venv}/python")
    subprocess.run([*install, "--only-binary=:all:", "cmake", *lowest], check=True)
    subprocess.run([*install, "--no-build-isolation", "--no-deps", ROOT], check=True)

    program = venv / "shardline"
    for command in ("serve", "shard", "router", "chat", "bench", "profile", "quantize"):
        subprocess.run([program, command, "--help"], check=True, capture_output=True)
    collector = stack.enter_context(Collector())
    flags = "--num-shard=2", "--quantize=int8", f"--otlp-endpoint={collector.address}"
    pinned = stack.enter_context(Server.serve(tiny, *flags[:2]))
    server = stack.enter_context(Server.serve(tiny, *flags, program=[program], cwd=tmp_path))
    requests = traffic.requests(4)
    assert traffic.one_by_one(server.client, requests) == traffic.one_by_one(
        pinned.client, requests
    )

    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["a", "b"]}}}
    chat = {"messages": [{"role": "user", "content": "Hello"}], "response_format": schema}
    reply = server.http("/v1/chat/completions", chat)[1]
    assert json.loads(reply["choices"][0]["message"]["content"]) in ("a", "b")
    assert server.http("/v1/chat/completions", {"messages": 1})[0] == 400
    tgi = {"inputs": "a", "parameters": {"max_new_tokens": 4}}
    assert "generated_text" in server.fetch("/generate_stream", tgi)[2]
    assert server.http("/openapi.json")[0] == 200
    assert server.metrics()["tgi_request_count"]
    wait_for(lambda: collector.spans)
    bench = program, "bench", f"--url={server.url}/v1", "--turns=1", "--workloads=single"
    subprocess.run(bench, check=True)

    empty_cache = {"HF_HUB_CACHE": str(tmp_path / "hub")}
    with Server.serve(models.SMOL_135M, program=[program], env=empty_cache) as real:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        assert "Paris" in real.client.generate(question, temperature=0, max_tokens=20).text
