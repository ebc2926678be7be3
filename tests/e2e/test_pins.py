"""Checks the pins against PyPI's metadata, as a local CPU wheel of torch can hide conflicts."""

import re
import subprocess
import sys
from importlib.metadata import version

import pytest

from support.server import ROOT

PINS = (ROOT / "constraints.txt").read_text()


def run_pins(*args):
    command = [sys.executable, ROOT / "scripts/pins.py", *args]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_pins_resolve_for_three_pythons_on_two_architectures():
    result = run_pins("--check")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("all pinned") == 6


@pytest.mark.parametrize(
    ("package", "replacement", "complaint"),
    [("triton", "triton==3.9.0", "does not resolve"), ("nvidia-cublas", "", "not yet pinned")],
)
def test_the_check_refuses_wrong_pins(tmp_path, package, replacement, complaint):
    file = tmp_path / "constraints.txt"
    file.write_text(re.sub(rf"(?m)^{package}==.*", replacement, PINS))
    result = run_pins("--check", f"--file={file}")
    assert result.returncode == 1
    assert complaint in result.stderr and package in result.stderr


@pytest.mark.full
def test_regenerating_fixes_a_wrong_pin_and_keeps_the_rest(tmp_path):
    file = tmp_path / "constraints.txt"
    file.write_text(re.sub(r"(?m)^triton==.*", "triton==3.9.0", PINS))
    assert run_pins(f"--file={file}").returncode == 0
    assert file.read_text() == PINS


def test_the_tests_run_on_the_triton_that_gpu_users_get():
    assert f"\ntriton=={version('triton')} " in PINS
