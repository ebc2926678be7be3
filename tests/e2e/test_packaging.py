"""Installs into new environments, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from support.server import ROOT, Process, Server, free_port


@pytest.fixture
def venv(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    return tmp_path / "venv/bin"


def test_the_router_image_steps_give_a_router_without_torch(venv, tmp_path, tiny, stack):
    source = tmp_path / "src"
    source.mkdir()
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    stage = (ROOT / "Dockerfile").read_text().split("AS router-build\n")[1].split("\n\n")[0]
    env = os.environ | {"PATH": f"{venv}:{os.environ['PATH']}", "CXX": "false"}
    for line in stage.splitlines():
        subprocess.run(line.removeprefix("RUN "), shell=True, check=True, cwd=source, env=env)
    shutil.rmtree(source)
    installed = subprocess.check_output([venv / "pip", "freeze"], text=True)
    assert "shardline" in installed and "torch" not in installed

    address, secret = f"127.0.0.1:{free_port()}", {"SHARDLINE_SHARD_SECRET": "sesame"}
    stack.enter_context(Process("shard", f"--model-id={tiny}", f"--listen={address}", env=secret))
    options = {"env": secret, "program": [venv / "shardline"], "cwd": tmp_path}
    router = stack.enter_context(Server("router", tiny, f"--shards={address}", **options))
    router.wait_ready()
    assert (
        router.http(
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2},
        )[0]
        == 200
    )
    subprocess.run([venv / "shardline", "health", f"--router=127.0.0.1:{router.port}"], check=True)


@pytest.mark.full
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
