"""Finds the compiled CPU kernels. A machine that serves only on GPUs may not have them."""

import functools
import hashlib
import importlib.util
from pathlib import Path


def cpu_kernels_file() -> Path | None:
    try:
        spec = importlib.util.find_spec("shardline_shard.ops.cpu._kernels")
    except ImportError:  # that imports their package, which needs them
        return None
    return Path(spec.origin) if spec and spec.origin else None


@functools.cache
def digest_of_code() -> bytes:
    """Of the shard's Python and its kernels. Any other version of them may compute other bits."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    if kernels := cpu_kernels_file():
        files.append(kernels)
    return b"".join(hashlib.sha256(file.read_bytes()).digest() for file in files)
