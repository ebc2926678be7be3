"""Brings .venv up to date, doing only what has changed. `make` runs it, through install.sh."""

import argparse
import ctypes
import dataclasses
import fcntl
import hashlib
import importlib.util
import json
import os
import subprocess
import sys
import sysconfig
import tomllib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dependencies
import prerequisites
from dependencies import CONSTRAINTS, PIP_INSTALL, ROOT

VENV = ROOT / ".venv"
RECORD = VENV / "installed.json"
OLD_RECORD = VENV / "installed"  # an empty file, from when every install had the dev tools
PYPROJECT = ROOT / "pyproject.toml"


@dataclasses.dataclass(frozen=True)
class Installation:
    """What a .venv was made from. The defaults describe an empty one."""

    location: str = ""  # the folder and the Python version, neither of which a venv can change
    dev_tools: bool = False
    torch_build: str = ""
    dependencies_hash: str = ""
    kernels_hash: str = ""
    # An editable install records the path of every module, and imports from there even after the
    # module has moved. So it is built again whenever the list of modules changes.
    module_paths_hash: str = ""

    def with_build_of(self, other: "Installation") -> "Installation":
        """Returns a copy whose kernels and editable install are those of `other`."""
        return dataclasses.replace(
            self, kernels_hash=other.kernels_hash, module_paths_hash=other.module_paths_hash
        )


def read_record() -> Installation:
    try:
        return Installation(**json.loads(RECORD.read_text()))
    except (OSError, ValueError, TypeError):
        return Installation(dev_tools=OLD_RECORD.exists())


def write_record(installation: Installation) -> None:
    unfinished = RECORD.with_suffix(".new")
    unfinished.write_text(json.dumps(dataclasses.asdict(installation)))
    unfinished.replace(RECORD)


def content_hash(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in sorted(files):
        digest.update(file.name.encode() + file.read_bytes())
    return digest.hexdigest()


def module_paths_hash() -> str:
    packages = tomllib.loads(PYPROJECT.read_text())["tool"]["scikit-build"]["wheel"]["packages"]
    paths = (path.relative_to(ROOT) for name in packages for path in (ROOT / name).rglob("*.py"))
    return hashlib.sha256(b"\0".join(sorted(map(bytes, paths)))).hexdigest()


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def choose_torch_build(previous: str) -> str:
    """Returns what TORCH_BUILD chose, now or at an earlier install, or auto-cpu or auto-cuda."""
    choice = os.environ.get("TORCH_BUILD") or (previous if previous in ("cpu", "cuda") else "auto")
    if choice not in ("auto", "cpu", "cuda"):
        sys.exit(f"error: TORCH_BUILD must be auto, cpu or cuda, not {choice!r}")
    if choice == "auto":
        return "auto-cuda" if has_nvidia_driver() else "auto-cpu"
    return choice


def wanted_installation(installed: Installation, dev_tools: bool) -> Installation:
    cpp_files = [path for path in (ROOT / "shard_server/csrc").rglob("*") if path.is_file()]
    return Installation(
        location=f"{VENV} {sysconfig.get_config_var('SOABI')}",
        dev_tools=dev_tools or installed.dev_tools,
        torch_build=choose_torch_build(installed.torch_build),
        dependencies_hash=content_hash([PYPROJECT, CONSTRAINTS]),
        kernels_hash=content_hash([PYPROJECT, ROOT / "CMakeLists.txt", *cpp_files]),
        module_paths_hash=module_paths_hash(),
    )


def install_dependencies(wanted: Installation) -> None:
    # Modules are compiled when first imported: compiling them all would add minutes. And pip
    # would warn of conflicts with Shardline itself, which is being replaced at the same time.
    pip_arguments = ["--no-compile", "--no-warn-conflicts"]
    pinned = dependencies.pinned_torch()
    has_pinned_torch = (dependencies.installed_torch() or "").partition("+")[0] == pinned
    if wanted.torch_build.endswith("cuda"):
        print("Installing the CUDA build of torch", flush=True)
        pip_arguments.append(f"torch!={pinned}+cpu")  # the CPU build would satisfy the pin too
    elif wanted.torch_build == "cpu" or not has_pinned_torch:  # any build runs on a CPU
        dependencies.install_cpu_torch(pip_arguments)
    dependencies.install("dev" if wanted.dev_tools else "serve", pip_arguments)


def build_kernels() -> subprocess.CompletedProcess[str]:
    """Compiles the extension, and installs Shardline as editable."""
    # Only variables reach pip's build environment. pip 25.3 and later read PIP_BUILD_CONSTRAINT.
    pins = dict.fromkeys(["PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT"], CONSTRAINTS.as_uri())
    return subprocess.run(
        [*PIP_INSTALL, "--no-deps", "--editable", str(ROOT)],
        env={"CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count() or 1), **os.environ, **pins},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def create_venv_and_restart(clear: bool) -> None:
    prerequisites.require(prerequisites.for_venv() + prerequisites.for_kernels())
    import venv

    print("Creating .venv", flush=True)
    RECORD.unlink(missing_ok=True)
    venv.create(VENV.resolve(), clear=clear, symlinks=True, with_pip=True)
    python = str(VENV / "bin/python")
    os.execv(python, [python, *sys.argv])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dev", action="store_true", help="add what tests and lint need")
    args = parser.parse_args()
    # Only one install runs at a time, even with `make serve` and `make test` in two terminals.
    fcntl.flock(os.open(__file__, os.O_RDONLY), fcntl.LOCK_EX)

    installed = read_record()
    wanted = wanted_installation(installed, args.dev)
    runs_in_venv = Path(sys.prefix).resolve() == VENV.resolve()
    is_unusable = not runs_in_venv or installed.location not in ("", wanted.location)
    if is_unusable or not importlib.util.find_spec("pip"):
        create_venv_and_restart(clear=is_unusable)
    if installed == wanted:
        return

    needs_build = installed.with_build_of(wanted) != installed
    needs_dependencies = installed.with_build_of(wanted) != wanted
    if needs_build:
        prerequisites.require(prerequisites.for_kernels())
    if RECORD.exists():  # if this install is cut short, the next must trust none of its steps
        unsure = dataclasses.replace(
            wanted, dependencies_hash="", kernels_hash="" if needs_build else wanted.kernels_hash
        )
        write_record(unsure)
    # The kernels need none of the dependencies, so they compile while those download.
    with ThreadPoolExecutor() as pool:
        build = pool.submit(build_kernels) if needs_build else None
        if needs_dependencies:
            install_dependencies(wanted)
        if build:
            print("Compiling the CPU kernels", flush=True)
            if (result := build.result()).returncode:
                sys.exit(f"{result.stdout}\nerror: the CPU kernels did not build; see above")
    write_record(wanted)
    OLD_RECORD.unlink(missing_ok=True)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
