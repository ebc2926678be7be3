"""Captures functions as CUDA graphs."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from shardline_shard.common.errors import LoadError

Key = TypeVar("Key")

# If CUDA rejects a capture, torch's allocator goes on as if it had not ended, and never frees
# memory again. Only a new process can use these devices.
broken_devices: set[torch.device] = set()


class Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    output: Tensor

    def replay(self) -> Tensor:
        """The graphs share their memory, so queue any use of the result before the next replay."""
        self.graph.replay()
        return self.output


def capture(
    functions: Mapping[Key, Callable[[], Tensor]],
    device: torch.device,
    report_progress: Callable[[], None],
) -> dict[Key, Graph]:
    """Runs each function once, then captures it. List the largest first: the rest reuse its memory.

    torch.cuda.graph() would empty the allocator's cache for each graph, which is slow, and would
    leave its stream current if a capture failed.
    """
    stream, pool, graphs = _capture_stream(device), torch.cuda.graph_pool_handle(), {}
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        # This loads the kernels, and allocates cuBLAS's workspace, which belongs to the stream.
        for function in functions.values():
            function()
            report_progress()
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()  # the graphs cannot use what those runs left in the cache
        with _no_garbage_collection():
            for key, function in functions.items():
                graphs[key] = _capture_one(function, pool, device)
                report_progress()
    torch.cuda.synchronize(device)
    return graphs


def _capture_one(
    function: Callable[[], Tensor], pool: "torch.cuda._POOL_HANDLE", device: torch.device
) -> Graph:
    graph = torch.cuda.CUDAGraph()
    # Other threads, NCCL's watchdog among them, may call CUDA meanwhile.
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        return Graph(graph, function())
    finally:
        try:
            graph.capture_end()
        except RuntimeError as error:
            broken_devices.add(device)
            cause = str(error.__context__ or error).strip().partition("\n")[0]
            raise LoadError(
                f"a CUDA graph could not be captured ({cause}); pass --cuda-graphs 0"
            ) from error


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all sessions, as torch keeps a cuBLAS workspace for each stream that it has used."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """The collector might destroy an old graph, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
