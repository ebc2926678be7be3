"""Checks and times the candidate matmuls for one matrix."""

import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from shardline_shard.ops.cuda import torch_int4
from shardline_shard.ops.cuda.kernels import rowwise
from shardline_shard.ops.cuda.kernels.launch import compiling_in_parallel
from shardline_shard.ops.cuda.matmuls import Matmul, in_plain_torch
from shardline_shard.ops.cuda.packing import CudaWeight

TOLERANCE = 0.02  # of a row's norm; bfloat16's rounding gives about 0.004
_CHECKED_ROWS = 64
COLD_BYTES = 160 << 20  # more than any card's L2 cache holds
_MAX_CALLS = 16
_HANDICAPS = {torch_int4.NAME: 1.1}  # it must win clearly, as its copy of the weights costs memory

log = logging.getLogger(__name__)


def row_error(actual: Tensor, expected: Tensor) -> float:
    """The largest error of a row, as a share of that row's norm. A NaN in any row gives NaN."""
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)).max())


class Trial:
    """Every range of rows gets the last rows of one random input, so results can be compared."""

    def __init__(
        self,
        weight: CudaWeight,
        bias: Tensor | None,
        like: Tensor,
        dtype: torch.dtype,
        max_rows: int,
        same_bits: bool,
    ) -> None:
        """With `same_bits`, a candidate must agree exactly with the first one that passed."""
        self._weight, self._bias, self._dtype, self._same_bits = weight, bias, dtype, same_bits
        generator = torch.Generator(like.device).manual_seed(0)
        self._x = like.new_empty(max_rows, weight.shape[1]).normal_(generator=generator)
        self._expected = in_plain_torch(self._x[-_CHECKED_ROWS:], weight, bias, torch.float32)
        self._first: Matmul | None = None

    def fastest(self, offered: dict[int, dict[str, Matmul]]) -> dict[int, str]:
        """For each number of rows, the name of the fastest candidate that is right."""
        with compiling_in_parallel():
            for rows, named in offered.items():
                for matmul in named.values():
                    with contextlib.suppress(Exception):  # `_passes` logs it
                        self._run(matmul, rows, self._weight)
        winners = {}
        for rows, named in offered.items():
            times = {
                name: self.seconds(matmul, rows) * _HANDICAPS.get(name, 1) if len(named) > 1 else 0
                for name, matmul in named.items()
                if self._passes(name, matmul, rows)
            }
            if not times:
                shape = "x".join(map(str, self._weight.shape))
                raise ArithmeticError(f"no matmul works for {rows} rows of a {shape} matrix")
            winners[rows] = min(times, key=times.__getitem__)
        return winners

    def seconds(self, matmul: Matmul, rows: int) -> float:
        """As in a real step, the weights are not cached, and a small kernel comes before each."""
        weights = self._copies * 4 if rows <= 512 else self._copies[:2]
        weights = weights[: max(4, len(self._copies))]

        def work() -> None:
            for weight in weights:
                rowwise.activate(self._x[:1], "relu", None, None)
                self._run(matmul, rows, weight)

        return device_seconds(work) / len(weights)

    def _run(self, matmul: Matmul, rows: int, weight: CudaWeight) -> Tensor:
        return matmul(self._x[-rows:], weight, self._bias, self._dtype)

    def _passes(self, name: str, matmul: Matmul, rows: int) -> bool:
        try:
            actual = self._run(matmul, rows, self._weight)[-_CHECKED_ROWS:]
        except Exception as error:  # such as a tile that is too large for this card
            log.debug("the matmul %s cannot run %d rows: %s", name, rows, error)
            return False
        if not row_error(actual, self._expected[-rows:]) < TOLERANCE:
            log.warning("the matmul %s is wrong for %d rows, and is not used", name, rows)
            return False
        self._first = self._first or matmul
        return not self._same_bits or torch.equal(actual, self._exact[-rows:])

    @cached_property
    def _exact(self) -> Tensor:
        assert self._first
        return self._run(self._first, _CHECKED_ROWS, self._weight)

    @cached_property
    def _copies(self) -> list[CudaWeight]:
        weight = self._weight
        fields = {"": weight} if isinstance(weight, Tensor) else vars(weight)
        tensors = {name: x for name, x in fields.items() if isinstance(x, Tensor)}

        def copy() -> CudaWeight:
            clones: dict[str, Any] = {name: x.clone() for name, x in tensors.items()}
            return clones[""] if isinstance(weight, Tensor) else replace(weight, **clones)

        # A candidate may read only one of the tensors.
        count = min(_MAX_CALLS - 1, COLD_BYTES // max(x.nbytes for x in tensors.values()))
        return [weight, *(copy() for _ in range(count))]


def device_seconds(work: Callable[[], None], before: Callable[[], object] = lambda: None) -> float:
    """The GPU is kept waiting while `work` is queued, so the host's time does not count."""
    host_seconds, times = 0.0, []
    for _ in range(3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        before()
        torch.cuda._sleep(int(min(host_seconds, 0.01) * 2.5e9))  # in clock cycles
        start.record()
        began = time.perf_counter()
        work()
        host_seconds = time.perf_counter() - began
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return float(min(times))
