"""A temporary virtual environment, so that nothing is installed into the machine's Python."""

import os
import re
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_SOURCES = (ROOT, ROOT / "proto", ROOT / "router", ROOT / "shard_server")


def create(folder: Path, wheels: Path) -> Path:
    """Returns a Python that imports from the wheels, this checkout, and then our own `sys.path`.

    PYTHONPATH is left as it is, and comes before all three.
    """
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for wheel in wheels.glob("*.whl"):
        _check_python_version(wheel)
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    (site / "gpu_check.pth").write_text("".join(f"{path}\n" for path in (*_SOURCES, *sys.path[1:])))

    # The rest of what installing Shardline would give, but for the C++ kernels of the CPU.
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    (metadata := site / f"shardline-{version}.dist-info/METADATA").parent.mkdir()
    metadata.write_text(f"Metadata-Version: 2.1\nName: shardline\nVersion: {version}\n")
    command = python.with_name("shardline")
    command.write_text(f"#!{python}\nfrom shardline._cli import main\n\nmain()\n")
    command.chmod(0o755)
    return python


def variables() -> dict[str, str]:
    """The environment variables of every step."""
    inherited = {name: value for name, value in os.environ.items() if name != "SHARDLINE_API_KEY"}
    return inherited | {
        "SHARDLINE_GPU_CHECK": "1",  # see tests/support/gpu_check.py
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # an image's own plugins can be slow, or broken
    }


def _check_python_version(wheel: Path) -> None:
    built_for, ours = re.search(r"-cp3(\d+)-cp3\d+-", wheel.name), sys.version_info.minor
    if built_for and int(built_for[1]) != ours:
        sys.exit(
            f"error: {wheel.name} is for Python 3.{built_for[1]}, and this is 3.{ours}; "
            f"run `make gpu-wheels ARGS=--python-version=3.{ours}`"
        )
