"""Copies from the host that do not wait for the device."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[np.generic] | Tensor, device: torch.device) -> Tensor:
    """torch keeps the pinned staging buffer until the copy has run."""
    return staged(array, device).to(device, non_blocking=True)


def staged(array: NDArray[np.generic] | Tensor, device: torch.device) -> Tensor:
    host = torch.as_tensor(array)
    return host.pin_memory() if device.type == "cuda" else host
