"""Compares the NEON kernels, under qemu, with the portable ones, which the other tests check."""

import shutil
import subprocess
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[2] / "shard_server/csrc"
COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(
        not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
        reason="needs g++-aarch64-linux-gnu and qemu-user",
    ),
]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("neon")
    compile = [
        COMPILER,
        "-std=c++20",
        "-O3",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-Wno-psabi",
        f"-I{CSRC}",
    ]
    for isa, flags in {"portable": [], "neon": ["-march=armv8.2-a+dotprod"]}.items():
        names = [f"-DISA_{isa.upper()}", f'-DISA_NAME="{isa}"', f"-DTABLE=kernels_{isa}"]
        source = ["-c", CSRC / "kernels/table.cpp", "-o", folder / f"{isa}.o"]
        subprocess.run([*compile, *flags, *names, *source], check=True)
    sources = [Path(__file__).with_name("neon_check.cpp"), CSRC / "dispatch.cpp"]
    sources += [CSRC / "thread_pool.cpp", folder / "portable.o", folder / "neon.o"]
    subprocess.run([*compile, "-static", *sources, "-o", folder / "check"], check=True)
    return folder / "check"


def test_neon_agrees_with_portable(program):
    output = subprocess.check_output([EMULATOR, "-cpu", "neoverse-n1", program], text=True)
    sets, *lines = output.splitlines()
    errors = {name: float(error) for name, error in (line.split(": ") for line in lines)}
    assert sets.split() == ["neon", "portable"] and len(errors) == 61
    # A fused multiply-add may round a rare activation to the next code.
    assert {name: error for name, error in errors.items() if not error < 2e-4} == {}


def test_an_older_processor_gets_the_portable_kernels(program):
    output = subprocess.check_output([EMULATOR, "-cpu", "cortex-a72", program, "list"], text=True)
    assert output.split() == ["portable"]
