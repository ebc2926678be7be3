"""One kernel interface, and its back ends."""

import os
from typing import Any

import torch

from shardline_shard.common.errors import LoadError
from shardline_shard.ops.interface import CudaSettings, Ops
from shardline_shard.ops.reference import ReferenceOps

DEFAULT_SETTINGS = CudaSettings()


def choose(kernels: str, dtype: str, index: int) -> tuple[str, torch.device]:
    """The back end's name, and the device of this host's shard `index`."""
    if kernels == "cuda" and os.environ.get("TRITON_INTERPRET") == "1":
        return kernels, torch.device("cpu")
    if kernels == "cpu" or not torch.cuda.is_available():
        if kernels == "cuda":
            raise LoadError("--kernels cuda needs a GPU, and torch sees none; leave the flag out")
        return ("cpu" if kernels == "auto" else kernels), torch.device("cpu")
    device = torch.device("cuda", index % torch.cuda.device_count())
    torch.cuda.set_device(device)
    if kernels == "auto":
        kernels = "reference" if dtype == "float32" else "cuda"
    return kernels, device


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
        card = torch.cuda.get_device_properties(device)
        if (card.major, card.minor) < (8, 9):
            raise LoadError(
                f"--fp8-activations needs compute capability 8.9, and the {card.name} has "
                f"{card.major}.{card.minor}; leave the flag out"
            )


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
