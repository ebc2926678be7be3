"""Every launch goes through here, so that a step can be traced where there is no GPU."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Launch:
    kernel: Any
    args: tuple[Any, ...]
    options: dict[str, Any]


# On torch's meta device a launch is only listed.
traced: list[Launch] = []


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, **options: Any) -> None:
    options["enable_fp_fusion"] = True  # the default is changing
    if first.is_meta:
        traced.append(Launch(kernel, (first, *args), options))
    else:
        kernel[grid](first, *args, **options)
