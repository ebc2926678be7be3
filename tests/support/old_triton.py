"""The Triton that comes with the oldest torch that Shardline allows."""

import subprocess
import sys

VERSION = "3.6.0"


def install(folder):
    """Returns a folder for PYTHONPATH. This Triton's interpreter fails with numpy 2.4."""
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    target = folder / "old-triton"
    subprocess.run([*command, f"--target={target}", f"triton=={VERSION}", "numpy<2.4"], check=True)
    return target
