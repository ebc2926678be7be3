"""Counts GPUs for the launcher and the shards alike, without importing torch."""

import ctypes
import importlib.util
import runpy
from pathlib import Path

from shardline_shard.common.errors import LoadError

_STUB_DRIVER, _NO_DEVICE = 34, 100  # from CUresult
_FIRST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version


def visible_gpus() -> int:
    """Raises LoadError if the driver is unusable, where torch would just report no GPU."""
    if not (needed := _torch_cuda_major()):
        return 0
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count, version = ctypes.c_int(), ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status in (_STUB_DRIVER, _NO_DEVICE):
        return 0
    if status:
        raise LoadError(
            f"NVIDIA's driver failed to start (CUDA error {status}); see what nvidia-smi says, "
            "or pass --kernels cpu"
        )
    driver.cuDriverGetVersion(ctypes.byref(version))
    # A driver runs every release of CUDA that has its own major version, or a lower one.
    if count.value and (major := version.value // 1000) < needed:
        first = f" to {_FIRST_DRIVERS[needed]} or later" if needed in _FIRST_DRIVERS else ""
        raise LoadError(
            f"NVIDIA's driver supports CUDA {major}.{version.value % 1000 // 10}, and torch is "
            f"built for CUDA {needed}; update the driver{first}, or pass --kernels cpu"
        )
    return count.value


def _torch_cuda_major() -> int:
    """0 if torch is built without CUDA."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return 0
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return int(version.partition(".")[0]) if version else 0
