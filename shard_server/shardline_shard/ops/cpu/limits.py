"""What this machine could do at best, and what the kernels' work would then take."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardline_shard.ops.cpu import _kernels
from shardline_shard.ops.cpu.memory import mapped

_READ_TASKS = 170  # 535 MB, so past the caches
_SECONDS = 0.6  # for each probe, whose best turn counts


class Cost(NamedTuple):
    seconds: float
    bytes: float  # of weights and cache
    integers: float  # multiply-adds, as the next
    floats: float


@dataclass(frozen=True)
class Limits:
    """Each for a second, on all the device's threads."""

    bytes: float
    integers: float
    floats: float

    @classmethod
    def of(cls, device: _kernels.Device) -> "Limits":
        memory = mapped((_READ_TASKS, _kernels.PROBE_SIZE), torch.uint8).numpy()
        memory.fill(1)

        def best(kind: _kernels.Probe, tasks: int, streams: int = 0) -> float:
            times = [0.0]
            while sum(times) < _SECONDS:
                start = time.perf_counter()
                device.probe(kind, memory, streams, tasks)
                times.append(time.perf_counter() - start)
            return tasks * _kernels.PROBE_SIZE / min(times[1:])

        tasks = 200 * device.threads
        return cls(
            max(best(_kernels.Probe.read, _READ_TASKS, streams) for streams in (1, 2, 4)),
            best(_kernels.Probe.integers, tasks),
            best(_kernels.Probe.floats, tasks),
        )

    def seconds(self, cost: Cost) -> float:
        """Reading and multiplying can overlap, so the longer of the two."""
        multiplying = cost.integers / self.integers + cost.floats / self.floats
        return max(cost.bytes / self.bytes, multiplying)
