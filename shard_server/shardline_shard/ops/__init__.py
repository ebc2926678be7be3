"""One kernel interface, and its back ends."""

import logging
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from shardline_shard.common.errors import LoadError
from shardline_shard.common.gpus import visible_gpus
from shardline_shard.ops.interface import CudaSettings, Ops
from shardline_shard.ops.reference import ReferenceOps

DEFAULT_SETTINGS = CudaSettings()

log = logging.getLogger(__name__)


def choose(kernels: str, dtype: str, index: int) -> tuple[str, torch.device]:
    """The back end's name, and the device of this host's shard `index`."""
    if kernels == "cuda" and os.environ.get("TRITON_INTERPRET") == "1":
        return kernels, torch.device("cpu")
    gpus = 0 if kernels == "cpu" else visible_gpus()
    if kernels == "cpu" or not torch.cuda.is_available():
        if gpus:  # the launcher has started a shard for each
            raise LoadError(
                "NVIDIA's driver has a GPU, but torch cannot use it; install torch again, or pass "
                "--kernels cpu"
            )
        if kernels == "cuda":
            raise LoadError("--kernels cuda needs a GPU, and torch sees none; leave the flag out")
        return ("cpu" if kernels == "auto" else kernels), torch.device("cpu")
    device = torch.device("cuda", index % torch.cuda.device_count())
    torch.cuda.set_device(device)
    if kernels == "auto":
        kernels = "reference" if dtype == "float32" else "cuda"
    if kernels == "cuda":
        remedy = "hide it with CUDA_VISIBLE_DEVICES, or pass --kernels cpu"
        _require_capability(device, (8, 0), "the cuda back end", remedy)
    return kernels, device


def _require_capability(
    device: torch.device, needed: tuple[int, int], feature: str, remedy: str
) -> None:
    card = torch.cuda.get_device_properties(device)
    if (card.major, card.minor) < needed:
        raise LoadError(
            f"{feature} needs compute capability {needed[0]}.{needed[1]}, and the {card.name} has "
            f"{card.major}.{card.minor}; {remedy}"
        )


def _check_triton_cache() -> None:
    """The images keep it on the model volume, which may be read-only."""
    if folder := os.environ.get("TRITON_CACHE_DIR"):
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            log.warning(
                "TRITON_CACHE_DIR is ignored, as %s cannot be written: %s", folder, error.strerror
            )
            del os.environ["TRITON_CACHE_DIR"]


def _check_settings(kernels: str, device: torch.device, settings: CudaSettings) -> None:
    if settings.deterministic and kernels == "reference":
        raise LoadError(
            "--deterministic needs the cpu or cuda back end, as plain torch sums in an order that "
            "depends on the batch; leave out --kernels reference, and on a GPU --dtype float32"
        )
    if not settings.fp8_activations:
        return
    if kernels != "cuda":
        raise LoadError(
            f"--fp8-activations needs the cuda back end, not {kernels}; leave the flag out"
        )
    if device.type == "cuda":
        _require_capability(device, (8, 9), "--fp8-activations", "leave the flag out")


def create(
    kernels: str,
    device: torch.device,
    dtype: torch.dtype,
    threads: int,
    settings: CudaSettings = DEFAULT_SETTINGS,
) -> Ops[Any]:
    _check_settings(kernels, device, settings)
    # A second pool of threads would fight the CPU kernels' own for the cores.
    torch.set_num_threads(1 if kernels == "cpu" else threads)
    if kernels == "reference":
        return ReferenceOps(device)
    try:
        if kernels == "cpu":
            from shardline_shard.ops.cpu import CpuOps

            return CpuOps(threads)
        _check_triton_cache()
        from shardline_shard.ops.cuda import CudaOps
    except ImportError as error:
        fix = (
            "install Shardline again with a C++ compiler" if kernels == "cpu" else "install Triton"
        )
        raise LoadError(
            f"the {kernels} kernels are missing ({error}); {fix}, or pass --kernels reference"
        ) from None
    if dtype == torch.float32 or (dtype == torch.bfloat16 and device.type == "cpu"):
        types = (
            "float16, as Triton's interpreter is wrong in bfloat16"
            if device.type == "cpu"
            else "float16 or bfloat16"
        )
        raise LoadError(f"--kernels cuda needs --dtype {types}")
    return CudaOps(device, dtype, settings)
