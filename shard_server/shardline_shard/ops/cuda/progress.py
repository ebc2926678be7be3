"""Tells a long step on a GPU from a hung one."""

import contextlib
from collections.abc import Iterator

import torch

_MATMULS_PER_MARK = 16  # about four layers


class Progress:
    """Counts work that the GPU has finished: the host queues a step long before it is over.

    Among the kernels go *marks*, which raise a counter and copy it to pinned memory. A CUDA graph
    can capture them, and reading the count makes no call to CUDA, so any thread may do it.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._matmuls, self._host_count, self._is_short = 0, 0, False
        self._marks = torch.zeros(1, dtype=torch.int64, device=device)
        self._pinned = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=self._on_gpu)
        self._finished_marks = self._pinned.numpy()

    @property
    def count(self) -> int:
        return self._host_count + int(self._finished_marks[0])

    def tick(self) -> None:
        """Called for each matmul that is queued."""
        if not self._on_gpu:
            self.advance()  # the interpreter has finished all that came before
        elif not self._is_short:
            self._matmuls += 1
            if self._matmuls % _MATMULS_PER_MARK == 0:
                self._pinned.copy_(self._marks.add_(1), non_blocking=True)

    def advance(self) -> None:
        """Called after work on the host, such as compiling kernels or capturing a graph."""
        self._host_count += 1

    @contextlib.contextmanager
    def short_work(self, is_short: bool = True) -> Iterator[None]:
        """Leaves the marks out of work that is always quick, where they would only cost time."""
        self._is_short = is_short
        try:
            yield
        finally:
            self._is_short = False
