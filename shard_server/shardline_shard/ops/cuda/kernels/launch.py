"""Every launch goes through here, so that a step can be traced where there is no GPU."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Launch:
    """A kernel launch that was recorded and not run."""

    kernel: Any
    args: tuple[Any, ...]
    options: dict[str, Any]


# Launches on torch's meta device are appended here. Tests compile them ahead of time.
traced: list[Launch] = []


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, **options: Any) -> None:
    options["enable_fp_fusion"] = True  # explicit, as Triton's default is changing
    if first.is_meta:
        traced.append(Launch(kernel, (first, *args), options))
    else:
        kernel[grid](first, *args, **options)
