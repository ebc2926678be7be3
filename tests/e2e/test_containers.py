"""The images and the compose stack, built and run by podman over a Debian from debootstrap."""

import contextlib
import functools
import json
import os
import platform
import re
import shutil
import signal
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

from shardline_shard.ops.cpu import _kernels
from support.checkout import copy_checkout
from support.containers import Engine, run
from support.index import Index
from support.server import SHARDLINE, Process, wait_for

pytestmark = pytest.mark.timeout(1800)
DEBIAN, BASE = "localhost/debian", "localhost/python"
SHARDS = ("shard-0", "shard-1")


@pytest.fixture(scope="module")
def engine():
    with contextlib.ExitStack() as stack:
        # Not in tmp_path, which is too long for a socket, and which pytest keeps.
        engine = Engine(Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
        engine.bootstrap_debian(DEBIAN)
        engine.extend(DEBIAN, BASE, "python3", "python3-venv", "python3-dev")
        yield engine


@pytest.fixture(scope="module")
def checkout(engine):
    return copy_checkout(engine.folder / "checkout")


@pytest.fixture(scope="module")
def cpu_index(engine):
    """Offers torch's CPU build if this machine's pip finds it; else the images fall back."""
    folder = engine.folder / "index"
    download = sys.executable, "-m", "pip", "download", "--no-deps", f"--dest={folder}/torch"
    run(*download, f"torch=={version('torch').partition('+')[0]}+cpu", check=False)
    with Index(folder) as index:
        yield index


@pytest.fixture(scope="module")
def kernel_options(request, engine):
    """Without --full the images get the kernels built here, as compiling them takes longest.

    A build context with the name of a stage replaces that stage."""
    fits_debian_12 = sys.version_info[:2] == (3, 11) and platform.libc_ver()[1] <= "2.36"
    if request.config.getoption("--full") or not fits_debian_12:
        return []
    stage = engine.folder / "kernel-build"
    (package := stage / "out/lib/python3.11/site-packages/shardline_shard/ops/cpu").mkdir(
        parents=True
    )
    shutil.copy(_kernels.__file__, package)
    return [f"--build-context=kernel-build={stage}"]


@pytest.fixture(scope="module")
def build(engine, checkout, cpu_index, kernel_options):
    """Builds a service's image from its compose settings, and names it as compose would."""
    variables = {"BASE_IMAGE": BASE, "TORCH_BUILD": "cpu", "TORCH_CPU_INDEX": cpu_index.url}
    config = json.loads(engine.compose(checkout, "config", "--format=json", **variables))

    @functools.cache
    def build(service, context=checkout):
        settings = config["services"]["shard-0" if service == "all-in-one" else service]["build"]
        options = [f"--build-arg={name}={value}" for name, value in settings["args"].items()]
        if service != "all-in-one":
            options.append(f"--target={settings['target']}")
        tag = f"shardline-{service}" + ("" if context == checkout else ":changed")
        engine.build(context, f"docker.io/library/{tag}", *options, *kernel_options)
        return tag

    return build


@pytest.fixture(scope="module")
def model(engine, tiny):
    """The tiny model, in a folder that a container's user can read."""
    folder = shutil.copytree(tiny, engine.folder / "model")
    run("chmod", "-R", "a+rX", folder)
    return folder


def wait_healthy(engine, port):
    patience = "--retry", 180, "--retry-delay", 1, "--retry-all-errors", "--max-time", 10
    run(*engine.on_host, "curl", "-sSf", *patience, f"127.0.0.1:{port}/health")


def open_stream(engine, port, tokens):
    body = {"prompt": "a", "max_tokens": tokens, "seed": 1, "ignore_eos": True, "stream": True}
    request = "-sN", f"127.0.0.1:{port}/v1/completions", "-d", json.dumps(body)
    return Process(*request, program=(*engine.on_host, "curl"))


def texts(stream):
    assert stream.popen.wait(180) == 0
    *events, done = re.findall(r"(?m)^data: (.*)", stream.log)
    assert done == "[DONE]"
    choices = [json.loads(event)["choices"][0] for event in events]
    assert choices[-1]["finish_reason"] == "length"
    return [choice["text"] for choice in choices]


def test_the_router_image_serves_without_torch(engine, build, model, stack):
    image, address = build("router"), "127.0.0.1:9000"
    installed = engine.podman("run", "--rm", "--entrypoint=pip", image, "freeze")
    assert "shardline" in installed and "torch" not in installed

    secret = {"SHARDLINE_SHARD_SECRET": "sesame"}
    flags = f"--model-id={model}", f"--listen={address}", "--threads=1"
    stack.enter_context(Process("shard", *flags, env=secret, program=(*engine.on_host, SHARDLINE)))
    engine.podman(
        "run", "--detach", "--name=router", "--network=host", f"--volume={model}:/model:ro",
        "--env=SHARDLINE_SHARD_SECRET=sesame", image,
        "router", "--model-id=/model", f"--shards={address}",
    )  # fmt: skip
    stack.callback(engine.remove, "router")
    wait_healthy(engine, 3000)
    assert any(texts(stack.enter_context(open_stream(engine, 3000, 16))))
    assert engine.podman("exec", "router", "id", "-u") == "1000\n"
    assert engine.podman("exec", "router", "shardline", "health") == "ok\n"


@pytest.mark.parametrize("service", ["router", pytest.param("shard-0", marks=pytest.mark.full)])
def test_a_source_change_rebuilds_only_the_last_layer(engine, build, service, tmp_path):
    changed = copy_checkout(tmp_path)
    with (changed / "shardline/__init__.py").open("a") as source:
        source.write("\nprint('changed')\n")
    images = build(service), build(service, changed)
    before, after = (engine.inspect(image, ".RootFS.Layers").split() for image in images)
    assert before[:-1] == after[:-1] and before[-1] != after[-1]
    assert engine.podman("run", "--rm", images[1], "--version").startswith("changed\n")


def test_the_compose_stack_streams_through_a_crash_and_stops_cleanly(
    engine, build, checkout, model, stack
):
    names = {service: f"shardline-{service}-1" for service in ("router", *SHARDS)}
    for service in names:
        build(service)
    variables = {
        "MODEL_ID": "/data/my model",
        "HTTP_PORT": "8080",
        "QUANTIZE": "int8",
        "COMMON_ARGS": "--max-concurrent-requests 7",
        "SHARD_ARGS": "--threads 1 --dtype float32",
        "ROUTER_ARGS": "--served-model-name 'a name'",
    }
    compose = functools.partial(engine.compose, checkout, **variables)
    stack.callback(compose, "down", "--volumes", "--timeout=0")
    stack.callback(lambda: print(compose("logs")))
    compose("create", "--no-build", "--pull=never")
    engine.podman("cp", model, f"{names['router']}:/data/my model")
    compose("up", "--detach", "--no-build", "--pull=never")

    wait_healthy(engine, 8080)
    for name in names.values():
        engine.podman("healthcheck", "run", name)
        engine.podman("exec", name, "touch", "/data/downloaded")
    info = json.loads(run(*engine.on_host, "curl", "-sf", "127.0.0.1:8080/info"))
    assert (info["model_id"], info["max_concurrent_requests"]) == ("a name", 7)
    ask = "from shardline import Client; print(Client('127.0.0.1:50051').info())"
    over_grpc = run(*engine.on_host, sys.executable, "-c", ask)
    for line in ('quantization: "int8"', 'dtype: "float32"', 'collective: "shared memory"'):
        assert line in over_grpc

    def open_long_stream():
        stream = stack.enter_context(open_stream(engine, 8080, 2000))
        wait_for(lambda: stream.log.count("data:") > 5)
        return stream

    undisturbed = texts(open_long_stream())
    for crashes, shard in enumerate(SHARDS, 1):
        # Not `compose kill`, after which an engine leaves the container stopped.
        container = int(engine.inspect(names[shard], ".State.Pid"))
        stream = open_long_stream()
        os.kill(container, signal.SIGKILL)
        assert texts(stream) == undisturbed
        assert engine.inspect(names[shard], ".RestartCount") == "1"
        assert compose("logs", "router").count("1 requests will be computed again") == crashes

    stream = open_long_stream()
    compose("stop")
    assert texts(stream) == undisturbed
    assert [engine.inspect(name, ".State.ExitCode") for name in names.values()] == ["0"] * 3
    compose("down", "--volumes")
    assert not engine.podman("ps", "--all", "--quiet") + engine.podman("volume", "ls", "--quiet")


@pytest.mark.parametrize(
    "entry", [[], pytest.param(["--entrypoint=text-generation-launcher"], marks=pytest.mark.full)]
)
def test_the_all_in_one_image_runs_like_tgis(engine, build, model, stack, entry):
    engine.podman(
        "run", "--detach", "--name=tgi", "--publish=8080:80", f"--volume={model}:/data/model",
        "--env=MODEL_ID=/data/model", "--env=NUM_SHARD=2", *entry, build("all-in-one"),
    )  # fmt: skip
    stack.callback(engine.remove, "tgi")
    wait_healthy(engine, 8080)
    body = json.dumps({"inputs": "a", "parameters": {"max_new_tokens": 8, "details": True}})
    reply = json.loads(run(*engine.on_host, "curl", "-sf", "127.0.0.1:8080/generate", "-d", body))
    assert reply["details"]["generated_tokens"] == 8
    engine.podman("stop", "--time=60", "tgi")
    assert engine.inspect("tgi", ".State.ExitCode") == "0"


@pytest.mark.full
def test_on_a_bare_debian_the_packages_that_make_suggests_are_enough(engine, checkout):
    def make_serve(image):
        # Without a network, a run that gets past the checks stops at its first download.
        command = "cp -r /checkout /src && PIP_RETRIES=0 TORCH_CPU_INDEX= make -C /src serve 2>&1"
        options = "--rm", "--network=none", f"--volume={checkout}:/checkout:ro"
        return engine.podman("run", *options, image, "sh", "-c", command, check=False)

    engine.extend(DEBIAN, "localhost/bare", "make", "python3")
    (advice,) = re.findall(r"apt install (.*)", make_serve("localhost/bare"))
    assert advice == "python3.11-venv g++ python3.11-dev"
    engine.extend("localhost/bare", "localhost/advised", *advice.split())
    output = make_serve("localhost/advised")
    assert "apt install" not in output and "pip could not install the dependencies" in output
