"""A roofline model: the measured memory bandwidth and multiply rates, and the time they allow."""

import statistics
import time
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardline_shard.ops.cpu import _kernels
from shardline_shard.ops.cpu.memory import mapped

_READ_TASKS = 170  # 535 MB in all, which is more than the processor's caches hold
_PROBE_SECONDS = 0.6  # A probe repeats for this long. Its median counts, so a burst does not.


class Cost(NamedTuple):
    """The time that an operation took, and the least work that it had to do."""

    seconds: float
    bytes: float = 0  # bytes of weights and cache
    integers: float = 0  # multiply-adds in int8
    shorts: float = 0  # multiply-adds in int16
    floats: float = 0  # multiply-adds in float32
    tiles: float = 0  # multiply-adds in int8, on AMX
    serial_seconds: float = 0  # in which one thread worked alone
    barriers: float = 0
    tasks: float = 0  # that the threads shared between those barriers


@dataclass(frozen=True)
class Limits:
    """How much of each kind of work in `Cost` all the threads together can do in a second."""

    bytes: float
    integers: float
    shorts: float  # equals `floats` if the instruction set has no faster int16 dot product
    floats: float
    tiles: float  # equals `integers` without AMX

    @classmethod
    def of(cls, device: _kernels.Device) -> "Limits":
        memory = mapped((_READ_TASKS, _kernels.PROBE_SIZE), torch.uint8).numpy()
        memory.fill(1)

        def rate(kind: _kernels.Probe, tasks: int, streams: int = 0) -> float:
            times = [0.0]
            while sum(times) < _PROBE_SECONDS:
                start = time.perf_counter()
                device.probe(kind, memory, streams, tasks)
                times.append(time.perf_counter() - start)
            return tasks * _kernels.PROBE_SIZE / statistics.median(times[1:])

        tasks = 200 * device.threads
        floats, integers = rate(_kernels.Probe.floats, tasks), rate(_kernels.Probe.integers, tasks)
        return cls(
            max(rate(_kernels.Probe.read, _READ_TASKS, streams) for streams in (1, 2, 4, 8)),
            integers,
            rate(_kernels.Probe.shorts, tasks) if device.has_int16_dot else floats,
            floats,
            rate(_kernels.Probe.tiles, tasks) if device.has_amx else integers,
        )

    def seconds(self, cost: Cost) -> float:
        """The least time for that work: the longest of reading and multiplying, as they overlap."""
        multiplying = (
            cost.integers / self.integers + cost.shorts / self.shorts + cost.floats / self.floats
        )
        return max(cost.bytes / self.bytes, multiplying, cost.tiles / self.tiles)
