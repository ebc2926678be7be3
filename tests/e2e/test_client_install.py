"""The distribution that has only the Python client, in a new environment."""

import json
import subprocess
import sys
import tomllib

import pytest

from support.server import ROOT

CLIENT = ROOT / "clients/python"
PROGRAM = """
import importlib.metadata, json, sys
import shardline, shardline_proto
from shardline import Client

with Client(sys.argv[1]) as client:
    reply = client.generate([{"role": "user", "content": "Hi"}], max_tokens=4, ignore_eos=True)
print(json.dumps({
    "tokens": len(reply.tokens),
    "from_the_client": ["shardline-client" in m.__file__ for m in (shardline, shardline_proto)],
    "installed": sorted(d.name for d in importlib.metadata.distributions()),
}))
"""


@pytest.mark.parametrize("way", ["plain", pytest.param("editable", marks=pytest.mark.full)])
def test_the_client_works_alone_and_beside_the_full_package(server, tmp_path, way):
    python = tmp_path / "venv/bin/python"

    def uv(*args):
        subprocess.run([sys.executable, "-m", "uv", "-q", *args], cwd=tmp_path, check=True)

    def pip(command, *args):
        pins = ROOT / "constraints.txt"
        options = [f"--constraints={pins}", f"--build-constraints={pins}"] * (command == "install")
        uv("pip", command, f"--python={python}", *options, *args)

    def run():
        output = subprocess.check_output([python, "-c", PROGRAM, server.address], cwd=tmp_path)
        result = json.loads(output)
        assert result["tokens"] == 4
        return result

    uv("venv", f"--python={sys.executable}", "venv")
    pip("install", "--only-binary=grpcio,protobuf", CLIENT)
    alone = run()
    assert alone["from_the_client"] == [True, True]
    assert {name.replace("_", "-") for name in alone["installed"]} == {
        "googleapis-common-protos", "grpcio", "protobuf", "shardline-client", "typing-extensions",
    }  # fmt: skip

    program = "from shardline import *\nfrom shardline import LLM"
    refused = subprocess.run([python, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert "line 2" in refused.stderr
    assert "ImportError: LLM runs a server, so it needs the shardline package" in refused.stderr

    # This is the real package but for its compiled kernels, which would take minutes.
    full = ["--no-deps", "-Cwheel.cmake=false", *["--editable"] * (way == "editable"), ROOT]
    pip("install", *full)
    assert run()["from_the_client"] == [False, False]
    if way == "plain":
        pip("uninstall", "shardline")
        assert run() == alone
        pip("install", *full)
    pip("uninstall", "shardline-client")
    assert run()["from_the_client"] == [False, False]


def test_the_client_needs_the_versions_that_the_full_package_does():
    client, full = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (CLIENT, ROOT)
    )
    assert set(client["dependencies"]) < set(full["dependencies"])
    assert client["requires-python"] == full["requires-python"]
