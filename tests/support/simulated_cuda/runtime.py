"""Devices, streams, events and graphs.

Work on a device runs at once, but the host cannot tell: what it downloads without blocking arrives
only when it waits, and what it uploads that way must stay unchanged until then.
"""

import collections
import contextlib
import threading
import time

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from support.simulated_cuda.memory import Memory, Pool, block_of, by_address

_CUBLAS_WORKSPACE = torch.empty(1 << 20, dtype=torch.uint8, device="meta")

machine = None  # the Machine that api.install made


class Gpu:
    def __init__(self, index, total_memory):
        self.index, self.memory = index, Memory(total_memory)
        self.default_stream, self.capture_stream = Stream(self), Stream(self)
        self._transfers = collections.deque()  # a function that finishes each one
        self.transfers_started = 0
        self._lock = threading.Lock()

    def start_transfer(self, finish):
        with self._lock:
            self._transfers.append(finish)
            self.transfers_started += 1

    def finish_transfers(self, count=None):
        """Up to the `count`th that was ever started, or all of them."""
        with self._lock:
            left = 0 if count is None else self.transfers_started - count
            while len(self._transfers) > left:
                self._transfers.popleft()()


class _ThreadState(threading.local):
    def __init__(self):
        self.device, self.streams, self.capture = 0, {}, None


class Machine:
    """Tests read `contexts`, and the `counts` of launches, captures, replays and transfers."""

    def __init__(self, num_gpus, total_memory):
        self.gpus = [Gpu(index, total_memory) for index in range(num_gpus)]
        self.thread = _ThreadState()
        self.counts = collections.Counter()
        self.waiting_is_an_error = False
        self.runs_kernels = True  # a test that needs no results is far quicker without

    @property
    def contexts(self):
        return [gpu.index for gpu in self.gpus if gpu.memory.has_context]

    def gpu(self, device=None):
        if isinstance(device, Gpu):
            return device
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        if (index or 0) >= len(self.gpus):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return self.gpus[self.thread.device if index is None else index]

    def open_context(self, device=None):
        gpu = self.gpu(device)
        gpu.memory.has_context = True
        return gpu

    def stream(self, device=None):
        gpu = self.gpu(device)
        return self.thread.streams.get(gpu, gpu.default_stream)

    def allocate(self, gpu, like):
        stream = self.stream(gpu)
        values = gpu.memory.allocate(like, stream, stream.graph and stream.graph.memory_pool)
        if stream.graph:  # a replay must not find what an earlier one left there
            stream.graph.calls.append((block_of(values).poison, (), {}, []))
        return values

    def use_cublas(self, gpu):
        """torch allocates a workspace at a stream's first matmul, and keeps it for good."""
        stream = self.stream(gpu)
        if stream.workspace is None:
            stream.workspace = self.allocate(gpu, _CUBLAS_WORKSPACE)

    def launch(self, gpu, function, *args, **kwargs):
        """Runs `function`, or during a capture only records it with its tensors' addresses."""
        if graph := self.stream(gpu).graph:
            return graph.record(function, args, kwargs)
        self.counts["launches"] += 1
        function(*args, **kwargs)

    def wait(self, gpu, implicit=True):
        self.forbid_in_capture()
        if implicit and self.waiting_is_an_error:
            raise RuntimeError("called a synchronizing CUDA operation")
        gpu.finish_transfers()

    def forbid_in_capture(self):
        if graph := self.thread.capture:
            graph.invalid = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


class Stream:
    def __init__(self, device=None, priority=0):
        self.gpu = device if isinstance(device, Gpu) else machine.open_context(device)
        self.device = torch.device("cuda", self.gpu.index)
        self.graph = self.workspace = None  # `graph` is the one that it is capturing

    def wait_stream(self, other):
        """Work runs in the order in which it is launched, so there is never any to wait for."""

    wait_event = wait_stream

    def synchronize(self):
        machine.wait(self.gpu)


def set_stream(stream):
    machine.thread.device, machine.thread.streams[stream.gpu] = stream.gpu.index, stream


@contextlib.contextmanager
def use_stream(stream):
    previous = machine.stream(stream.gpu), machine.stream()
    set_stream(stream)
    try:
        yield
    finally:
        for stream in previous:
            set_stream(stream)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._gpu = None

    def record(self, stream=None):
        self._gpu = machine.open_context((stream or machine.stream()).gpu)
        self._transfers, self._time = self._gpu.transfers_started, time.perf_counter()

    def synchronize(self):
        machine.forbid_in_capture()
        machine.open_context()  # on the thread's current device, whichever the event is on
        if self._gpu:
            self._gpu.finish_transfers(self._transfers)

    def query(self):
        self.synchronize()
        return True

    def elapsed_time(self, end):
        return (end._time - self._time) * 1000


class CUDAGraph:
    def __init__(self):
        self.calls, self.invalid, self.memory_pool = [], False, None
        self._machine, self._captured = machine, False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._stream = stream = machine.stream()
        if stream is stream.gpu.default_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        machine.forbid_in_capture()
        self.memory_pool = pool or Pool()
        self.memory_pool.graphs += 1
        stream.gpu.memory.captures += 1
        stream.graph = machine.thread.capture = self
        machine.counts["captures"] += 1

    def record(self, function, args, kwargs):
        def on_device(x):
            return isinstance(x, torch.Tensor) and block_of(x)

        blocks = [block_of(x) for x in tree_leaves((args, kwargs)) if on_device(x)]
        self.calls.append((function, *tree_map_only(on_device, by_address, (args, kwargs)), blocks))

    def capture_end(self):
        if machine.stream() is not self._stream:
            raise RuntimeError("Capture must end on the same stream it began on")
        self._stream.graph = machine.thread.capture = None
        if self.invalid:  # as in torch 2.11, the allocator never hears that the capture has ended
            raise RuntimeError(
                "CUDA error: operation failed due to a previous error during capture"
            )
        self._stream.gpu.memory.captures -= 1
        self._captured = True

    def pool(self):
        return self.memory_pool

    def replay(self):
        if not self._captured:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture")
        machine.forbid_in_capture()
        machine.counts["replays"] += 1
        for function, args, kwargs, blocks in self.calls:
            if any(block.released for block in blocks):
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            function(*args, **kwargs)

    def reset(self):
        if self._captured:
            self._captured, self.calls = False, []
            self.memory_pool.graphs -= 1
            if other := self._machine.thread.capture:
                other.invalid = True

    __del__ = reset


@contextlib.contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    """torch.cuda.graph, which leaves its stream current if the capture fails."""
    gpu, previous = machine.gpu(), machine.stream()
    machine.wait(gpu, implicit=False)
    gpu.memory.empty_cache()
    set_stream(stream or gpu.capture_stream)
    cuda_graph.capture_begin(pool, capture_error_mode)
    try:
        yield
    finally:
        cuda_graph.capture_end()
        set_stream(previous)
