"""`make serve` in a fresh checkout, with the real make, venv and pip.

The indexes are on loopback and their packages are empty, so that a run takes seconds.
test_packaging.py installs the real ones.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.checkout import copy_checkout
from support.index import Index, write_wheel
from support.server import ROOT, free_port

PINS = dict(re.findall(r"(?m)^([\w-]+)==(\S+)", (ROOT / "constraints.txt").read_text()))
DEFAULT_TORCH, CPU_TORCH = PINS["torch"], PINS["torch"] + "+cpu"
PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
DEV_TOOLS = {"mypy", "playwright", "pytest", "transformers"}
BUILDING = "Compiling the CPU kernels"
# Takes the place of scikit-build-core: it compiles nothing, and returns a ready wheel.
BUILD_BACKEND = """
import os, shutil
def build_editable(folder, config_settings=None, metadata_directory=None):
    return os.path.basename(shutil.copy({wheel!r}, folder))
"""


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    for name, version in PINS.items():
        write_wheel(folder / name, name, version)
        write_wheel(folder / name, name, "9999")  # what an install that ignores the pins would take
    program = {"echo.py": "import sys\ndef main(): print('shardline', *sys.argv[1:])"}
    wheel = write_wheel(folder, "shardline", "0", program, "[console_scripts]\nshardline=echo:main")
    backend = {"scikit_build_core/build.py": BUILD_BACKEND.format(wheel=str(wheel))}
    name = "scikit-build-core"
    write_wheel(folder / name, name, PINS[name], backend)
    return folder


class Machine:
    """A checkout on a simulated machine, with no GPU and none of the host's pip settings."""

    def __init__(self, folder, packages, stack):
        self.checkout = copy_checkout(folder / "a checkout")
        self.cpu_wheel = write_wheel(folder / "cpu/torch", "torch", CPU_TORCH)
        self.pypi = stack.enter_context(Index(packages))
        self.cpu_index = stack.enter_context(Index(folder / "cpu"))
        # An empty file cannot be loaded, and hides a real driver.
        self.driver = folder / "libcuda.so.1"
        self.driver.touch()
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "LD_LIBRARY_PATH": str(folder),
            "PYTHON": os.path.realpath(sys.executable),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": self.pypi.url,
            "TORCH_CPU_INDEX": self.cpu_index.url,
        }

    def install_driver(self):
        subprocess.run(["c++", "-shared", "-xc++", os.devnull, "-o", self.driver], check=True)

    def make(self, *args, fails=False):
        command = [shutil.which("make"), *args]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        result = subprocess.run(command, cwd=self.checkout, env=self.env, **options)
        assert bool(result.returncode) == fails, result.stdout
        assert "Traceback" not in result.stdout or fails
        return result.stdout

    def refusal(self, *args):
        """The output of a `make serve` that must stop before it makes or downloads anything."""
        output = self.make("serve", *args, fails=True)
        assert "Traceback" not in output
        assert not (self.pypi.requests or (self.checkout / ".venv").exists())
        return output

    @property
    def installed(self):
        found = self.checkout.glob(".venv/lib/*/site-packages/*.dist-info")
        pairs = (path.stem.split("-") for path in found)
        return {name.replace("_", "-"): version for name, version in pairs}


@pytest.fixture
def machine(tmp_path, packages, stack):
    return Machine(tmp_path, packages, stack)


def test_make_serve_installs_the_minimum_and_then_only_what_changed(machine):
    output = machine.make("serve", "MODEL=a/b", "ARGS=--quantize int4")
    assert output.endswith("\nshardline serve --model-id a/b --quantize int4\n")
    assert machine.installed["torch"] == CPU_TORCH
    assert machine.installed["grpcio"] == PINS["grpcio"]
    assert not DEV_TOOLS & machine.installed.keys()
    assert all(path.startswith("/torch/") for path in machine.cpu_index.requests)

    machine.pypi.requests.clear()
    assert BUILDING not in machine.make("serve")
    assert not machine.pypi.requests

    assert BUILDING not in machine.make("install")
    assert machine.installed.keys() > DEV_TOOLS
    assert machine.installed["torch"] == CPU_TORCH

    with (machine.checkout / "shard_server/csrc/bindings.cpp").open("a") as source:
        source.write("// changed\n")
    assert BUILDING in machine.make("serve")

    machine.install_driver()
    machine.make("serve")
    assert machine.installed["torch"] == DEFAULT_TORCH


def test_moving_a_module_renews_the_editable_install_but_editing_one_does_not(machine):
    """The install maps each module to its path, and that map wins over the files on disk."""
    machine.make("serve")
    module = machine.checkout / "shardline/client.py"
    module.write_text(module.read_text() + "# changed\n")
    assert BUILDING not in machine.make("serve")

    module.with_suffix("").mkdir()
    module.rename(module.with_suffix("") / "__init__.py")
    machine.pypi.requests.clear()
    assert BUILDING in machine.make("serve")
    assert not any("grpcio" in path for path in machine.pypi.requests)
    assert BUILDING not in machine.make("serve")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("is silent", "cannot be reached"),
        pytest.param("has a broken wheel", "failed", marks=pytest.mark.full),
        pytest.param("refuses", "cannot be reached", marks=pytest.mark.full),
        pytest.param("lacks the version", "failed", marks=pytest.mark.full),
        pytest.param("is turned off", "is empty", marks=pytest.mark.full),
    ],
)
def test_it_takes_the_default_torch_if_the_cpu_index(machine, stack, fault, reason):
    match fault:
        case "is silent":
            port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            machine.env["TORCH_CPU_INDEX"] = f"http://127.0.0.1:{port}"
        case "has a broken wheel":
            machine.cpu_wheel.write_bytes(machine.cpu_wheel.read_bytes()[:100])
        case "refuses":
            machine.env["TORCH_CPU_INDEX"] = f"http://127.0.0.1:{free_port()}"
        case "lacks the version":
            machine.cpu_wheel.unlink()
        case "is turned off":
            machine.env["TORCH_CPU_INDEX"] = ""
    assert re.search(f"No CPU build of torch: .* {reason}", machine.make("serve"))
    assert machine.installed["torch"] == DEFAULT_TORCH


@pytest.mark.full
def test_torch_build_overrides_the_driver_and_is_remembered(machine):
    machine.install_driver()
    machine.make("serve")
    assert machine.installed["torch"] == DEFAULT_TORCH and not machine.cpu_index.requests
    machine.make("serve", "TORCH_BUILD=cpu")
    machine.make("install")
    assert machine.installed["torch"] == CPU_TORCH
    machine.make("serve", "TORCH_BUILD=auto")
    assert machine.installed["torch"] == DEFAULT_TORCH


@pytest.mark.full
def test_an_install_that_failed_or_was_moved_repairs_itself(machine):
    machine.make("serve", f"PIP_INDEX_URL={machine.pypi.url}/empty", fails=True)
    assert "shardline serve" in machine.make("serve").splitlines()[-1]
    machine.checkout = machine.checkout.rename(machine.checkout.with_name("moved"))
    assert "shardline serve" in machine.make("serve").splitlines()[-1]


def test_a_missing_compiler_is_named(machine, tmp_path):
    (programs := tmp_path / "bin").mkdir()
    for name in ("sh", "dirname"):
        (programs / name).symlink_to(shutil.which(name))
    machine.env["PATH"] = str(programs)
    output = machine.refusal()
    assert "no C++ compiler" in output
    assert "apt install g++\n" in output and "dnf install gcc-c++\n" in output


def test_a_compiler_without_cpp20_is_named(machine, tmp_path):
    (old := tmp_path / "old-g++").write_text('#!/bin/sh\nexec c++ "$@" -std=c++17\n')
    old.chmod(0o755)
    assert f"{old} cannot compile C++20" in machine.refusal(f"CXX={old}")


def test_missing_headers_and_venv_are_named_together(machine, tmp_path):
    """Debian's python3 comes like this: without include/ and ensurepip."""
    stdlib = Path(sysconfig.get_path("stdlib"))
    (library := tmp_path / "python" / stdlib.relative_to(sys.base_prefix)).mkdir(parents=True)
    for module in stdlib.iterdir():
        if module.name not in ("ensurepip", "site-packages"):
            (library / module.name).symlink_to(module)
    machine.env["PYTHONHOME"] = str(tmp_path / "python")
    output = machine.refusal()
    assert "Python.h is missing" in output
    assert f"apt install {PYTHON}-venv {PYTHON}-dev\n" in output


def test_a_missing_python_and_a_wrong_torch_build_are_named(machine):
    assert "needs Python 3.11 or later" in machine.refusal("PYTHON=/nonexistent/python3")
    assert "TORCH_BUILD must be auto, cpu or cuda" in machine.refusal("TORCH_BUILD=gpu")
