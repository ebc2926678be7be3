"""Tells a long step on a GPU from a hung one."""

import torch


class Progress:
    def __init__(self, device: torch.device) -> None:
        self._device, self._count = device, 0

    def tick(self) -> None:
        """Called for each matmul that is queued."""
        self._count += 1

    @property
    def count(self) -> int:
        return self._count
