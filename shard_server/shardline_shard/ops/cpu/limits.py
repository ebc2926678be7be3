"""What this machine could do at best, and what the kernels' work would then take."""

import statistics
import time
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardline_shard.ops.cpu import _kernels
from shardline_shard.ops.cpu.memory import mapped

_READ_TASKS = 170  # 535 MB, so past the caches
_SECONDS = 0.6  # for each probe, whose median turn counts: a burst is no limit


class Cost(NamedTuple):
    seconds: float
    bytes: float  # of weights and cache
    integers: float  # multiply-adds in int8; then in int16 and float32
    shorts: float
    floats: float


@dataclass(frozen=True)
class Limits:
    """Each for a second, on all the device's threads."""

    bytes: float
    integers: float
    shorts: float  # that of floats, where 16-bit integers are no faster
    floats: float

    @classmethod
    def of(cls, device: _kernels.Device) -> "Limits":
        memory = mapped((_READ_TASKS, _kernels.PROBE_SIZE), torch.uint8).numpy()
        memory.fill(1)

        def rate(kind: _kernels.Probe, tasks: int, streams: int = 0) -> float:
            times = [0.0]
            while sum(times) < _SECONDS:
                start = time.perf_counter()
                device.probe(kind, memory, streams, tasks)
                times.append(time.perf_counter() - start)
            return tasks * _kernels.PROBE_SIZE / statistics.median(times[1:])

        tasks = 200 * device.threads
        floats = rate(_kernels.Probe.floats, tasks)
        return cls(
            max(rate(_kernels.Probe.read, _READ_TASKS, streams) for streams in (1, 2, 4)),
            rate(_kernels.Probe.integers, tasks),
            rate(_kernels.Probe.shorts, tasks) if device.shorts else floats,
            floats,
        )

    def seconds(self, cost: Cost) -> float:
        """Reading and multiplying can overlap, so the longer of the two."""
        multiplying = (
            cost.integers / self.integers + cost.shorts / self.shorts + cost.floats / self.floats
        )
        return max(cost.bytes / self.bytes, multiplying)
