"""Installs Shardline's dependencies, but not Shardline, for the Python that runs this.

It needs only pyproject.toml and constraints.txt, so an image can keep the result as a layer.
"""

import argparse
import http.client
import importlib.metadata
import os
import re
import subprocess
import sys
import threading
import tomllib
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONSTRAINTS = ROOT / "constraints.txt"
PIP_INSTALL = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check"]
DEFAULT_CPU_INDEX = "https://download.pytorch.org/whl/cpu"
INDEX_TIMEOUT_SECONDS = 5


def requirements(group: str) -> list[str]:
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    serving: list[str] = pyproject["project"]["dependencies"]
    groups: dict[str, list[str]] = {
        "router": pyproject["dependency-groups"]["router"],
        "serve": serving,
        "dev": serving + pyproject["project"]["optional-dependencies"]["dev"],
    }
    return groups[group]


def pinned_torch() -> str:
    (version,) = re.findall(r"(?m)^torch==(\S+)", CONSTRAINTS.read_text())
    return str(version)


def installed_torch() -> str | None:
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return None


def install_cpu_torch(pip_options: list[str]) -> None:
    """Installs torch's CPU build if it is available. If not, `install` takes the default build."""
    # --no-deps, so that nothing but torch comes from PyTorch's index.
    command = [*PIP_INSTALL, *pip_options, "--no-deps", f"torch=={pinned_torch()}+cpu"]
    print("Installing the CPU build of torch", flush=True)
    # It may be installed already, or be in a mirror or a folder that pip is set up to use.
    if subprocess.run(command, capture_output=True).returncode == 0:
        return
    index = os.environ.get("TORCH_CPU_INDEX", DEFAULT_CPU_INDEX).rstrip("/")
    if not index:
        reason = "TORCH_CPU_INDEX is empty"
    elif not _answers(f"{index}/torch/"):
        reason = f"{index} cannot be reached"
    elif subprocess.run([*command, f"--index-url={index}"]).returncode:
        reason = f"the download from {index} failed"
    else:
        return
    print(
        f"No CPU build of torch: {reason}. Taking the default build, which also runs without "
        "a GPU but is several gigabytes larger.",
        flush=True,
    )


def _answers(url: str) -> bool:
    """Probes an index, as pip would retry for minutes behind a firewall that drops packets."""
    answered = threading.Event()

    def ask() -> None:
        try:
            urllib.request.urlopen(url).close()
        except (OSError, ValueError, http.client.HTTPException):
            return
        answered.set()

    # Use a thread: a socket's timeout covers neither DNS nor the sum over a host's addresses.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(INDEX_TIMEOUT_SECONDS)
    return answered.is_set()


def install(group: str, pip_arguments: list[str]) -> None:
    command = [*PIP_INSTALL, f"--constraint={CONSTRAINTS}", *pip_arguments, *requirements(group)]
    if subprocess.run(command).returncode:
        sys.exit("error: pip could not install the dependencies; its reason is above")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=["router", "serve"])
    parser.add_argument("--torch", choices=["cpu", "cuda"], default="cuda")
    args = parser.parse_args()
    if args.torch == "cpu":
        install_cpu_torch([])
    install(args.group, [])


if __name__ == "__main__":
    main()
