"""The CPU's twin of a CUDA graph: the model runs once to list its calls, which C++ then replays."""

import weakref
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from shardline_shard.ops.cpu import _kernels
from shardline_shard.ops.cpu.memory import mapped


class Recording:
    def __init__(self, device: _kernels.Device, rows: int) -> None:
        self.program = _kernels.Program(device)
        self._device, self._rows = device, rows
        self._segments: list[Callable[[int], None]] = [self.program.run]
        self._buffers: dict[int, Tensor] = {}
        self._spare: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._memory: list[object] = []

    def keep(self, *owners: object) -> None:
        """Keeps alive what a recorded call points into."""
        self._memory.extend(owners)

    def buffer(self, width: int) -> Tensor:
        """[rows, width]. It is used again once the model drops it, so layers share a few."""
        spare = self._spare[width]
        if not spare:
            spare.append(mapped((self._rows, width), torch.float32))
            self._buffers[spare[0].data_ptr()] = spare[0]
        memory = spare.pop()
        lease: np.ndarray = memory.numpy()[:]
        weakref.finalize(lease, spare.append, memory)
        return torch.from_numpy(lease)

    def memory_of(self, buffer: Tensor) -> Tensor:
        """The same memory, which can be held without keeping the buffer from being used again."""
        return self._buffers[buffer.data_ptr()]

    def call_python(self, call: Callable[[int], None]) -> None:
        """Ends the native segment, for what only torch can do."""
        self.program = _kernels.Program(self._device)
        self._segments += [call, self.program.run]

    def replay(self, rows: int) -> None:
        if not 0 < rows <= self._rows:
            raise ValueError(f"a recording of {self._rows} rows cannot replay {rows}")
        for segment in self._segments:
            segment(rows)
