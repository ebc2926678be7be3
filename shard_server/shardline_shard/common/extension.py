"""Finds the compiled CPU kernels. A machine that serves only on GPUs may not have them."""

import importlib.util
from pathlib import Path


def cpu_kernels_file() -> Path | None:
    try:
        spec = importlib.util.find_spec("shardline_shard.ops.cpu._kernels")
    except ImportError:  # that imports their package, which needs them
        return None
    return Path(spec.origin) if spec and spec.origin else None
