"""What the install needs from the system, and the package that provides each."""

import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
# The newest parts of the standard library that the kernels use.
_CPP20_PROBE = """
#include <bit>
#include <span>
static_assert(std::bit_cast<unsigned>(1.0f) == 0x3f800000);
"""


@dataclass(frozen=True)
class Missing:
    problem: str
    apt_package: str
    dnf_package: str


def for_venv() -> list[Missing]:
    if all(importlib.util.find_spec(module) for module in ("venv", "ensurepip")):
        return []
    return [Missing("Python's venv or ensurepip module is missing", f"{_PYTHON}-venv", _PYTHON)]


def for_kernels() -> list[Missing]:
    missing = []
    if problem := _compiler_problem():
        missing.append(Missing(problem, "g++", "gcc-c++"))
    header = Path(sysconfig.get_path("include"), "Python.h")
    if not header.exists():
        missing.append(Missing(f"{header} is missing", f"{_PYTHON}-dev", f"{_PYTHON}-devel"))
    return missing


def _compiler_problem() -> str | None:
    # In the order in which CMake looks for them.
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    for name in names:
        command = [*shlex.split(name), "-std=c++20", "-fsyntax-only", "-xc++", "-"]
        try:
            result = subprocess.run(command, input=_CPP20_PROBE, capture_output=True, text=True)
        except OSError:
            continue
        if result.returncode == 0:
            return None
        return (
            f"{name} cannot compile C++20, which takes GCC 11 or later; "
            "if the system's is older, name a newer one with CXX, as in CXX=g++-12"
        )
    return f"there is no C++ compiler (tried {', '.join(names)})"


def require(missing: list[Missing]) -> None:
    """Exits with all the problems at once, and one command that fixes them."""
    if missing:
        lines = [f"error: {entry.problem}" for entry in missing]
        lines.append("  Debian, Ubuntu: apt install " + " ".join(m.apt_package for m in missing))
        lines.append("  Fedora, RHEL:   dnf install " + " ".join(m.dnf_package for m in missing))
        sys.exit("\n".join(lines))
