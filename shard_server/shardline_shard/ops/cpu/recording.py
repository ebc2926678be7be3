"""Like a CUDA graph for the CPU: the model runs once to list its calls, and C++ replays them."""

import weakref
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from shardline_shard.ops.cpu import _kernels
from shardline_shard.ops.cpu.memory import mapped


class Recording:
    """One forward pass over fixed buffers of `rows` rows, which can be replayed for fewer.

    Kernel calls are added to `program`. It holds only addresses, so every tensor that a call uses
    must come from `buffer` or be passed to `keep`.
    """

    def __init__(self, device: _kernels.Device, rows: int) -> None:
        self.program = _kernels.Program(device)
        self._device, self._rows = device, rows
        self._segments: list[Callable[[int], None]] = [self.program.run]
        self._buffers: dict[int, Tensor] = {}
        self._free_buffers: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._kept: list[object] = []

    def keep(self, *owners: object) -> None:
        """Keeps these objects alive for as long as the recording."""
        self._kept.extend(owners)

    def buffer(self, width: int) -> Tensor:
        """Gives a float32 [rows, width] for a call's output.

        Its memory is handed out again once the model drops the tensor and all its views, so all
        layers share a few buffers.
        """
        free = self._free_buffers[width]
        if not free:
            free.append(mapped((self._rows, width), torch.float32))
            self._buffers[free[0].data_ptr()] = free[0]
        memory = free.pop()
        # The tensor and its views keep this array alive, so its finalizer runs after the last one.
        lease: np.ndarray = memory.numpy()[:]
        weakref.finalize(lease, free.append, memory)
        return torch.from_numpy(lease)

    def memory_of(self, buffer: Tensor) -> Tensor:
        """Gives a tensor over the buffer's memory that does not keep it from being reused."""
        return self._buffers[buffer.data_ptr()]

    def call_python(self, call: Callable[[int], None]) -> None:
        """Adds a Python call, such as a gloo all-reduce. Later kernels go in a new `program`."""
        self.program = _kernels.Program(self._device)
        self._segments += [call, self.program.run]

    def replay(self, rows: int) -> None:
        if not 0 < rows <= self._rows:
            raise ValueError(f"a recording of {self._rows} rows cannot replay {rows}")
        for segment in self._segments:
            segment(rows)
