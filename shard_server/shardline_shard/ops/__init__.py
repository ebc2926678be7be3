"""One kernel interface, and its back ends."""

from typing import Any

import torch

from shardline_shard.errors import LoadError
from shardline_shard.ops.interface import Ops
from shardline_shard.ops.reference import ReferenceOps


def select(kernels: str, threads: int) -> Ops[Any]:
    if kernels == "reference":
        torch.set_num_threads(threads)
        return ReferenceOps()
    try:
        from shardline_shard.ops.cpu import CpuOps
    except ImportError as error:
        raise LoadError(
            f"the CPU kernels are not built ({error}); "
            "install Shardline again with a C++ compiler, or pass --kernels reference"
        ) from None
    # A second pool of threads would fight the kernels' own for the cores.
    torch.set_num_threads(1)
    return CpuOps(threads)
