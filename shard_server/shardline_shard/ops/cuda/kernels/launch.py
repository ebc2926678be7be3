"""Every launch goes through here, so that a step can be traced where there is no GPU."""

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Triton's interpreter runs kernels on the CPU, and has no inline assembly.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@dataclass(frozen=True)
class Launch:
    """A kernel launch that was recorded and not run."""

    kernel: Any
    args: tuple[Any, ...]
    options: dict[str, Any]


# Launches on torch's meta device are appended here. Tests compile them ahead of time.
traced: list[Launch] = []
_compile_only = ContextVar("compile_only", default=False)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, **options: Any) -> None:
    """A kernel with a parameter named PDL must call `await_inputs` before it reads or writes an
    activation. In return, it starts while the kernel before it still runs."""
    options["enable_fp_fusion"] = True  # explicit, as Triton's default is changing
    if "PDL" in kernel.arg_names:
        options["PDL"] = options["launch_pdl"] = _has_dependent_launch(first.device)
    if first.is_meta:
        traced.append(Launch(kernel, (first, *args), options))
    elif _compile_only.get():
        kernel.warmup(first, *args, grid=grid, **options)
    else:
        kernel[grid](first, *args, **options)


@functools.cache
def _has_dependent_launch(device: torch.device) -> bool:
    on_gpu = device.type == "cuda" and not INTERPRETED
    return on_gpu and torch.cuda.get_device_capability(device) >= (9, 0)


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Programmatic dependent launch: waits for the previous kernel, and lets the next one start."""
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@contextlib.contextmanager
def compiling_in_parallel() -> Iterator[None]:
    """Launches in the body only compile their kernels. Errors wait for the real launch."""
    token = _compile_only.set(True)
    try:
        with ThreadPoolExecutor(8) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            yield
    finally:
        _compile_only.reset(token)
