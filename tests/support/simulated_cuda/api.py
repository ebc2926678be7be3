"""Puts the simulation in the place of torch's CUDA support.

Each function takes `patch`, which works as setattr does. A fixture passes one that it can undo.
"""

import contextlib
import ctypes
import os
import uuid
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from support.simulated_cuda import memory, nccl, runtime, tensors

_CPU, _CUDA = 0, 1  # in c10::DeviceType
_FACTORIES = ("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step")


class _HostGenerator(torch.Generator):
    """Random values are made on the host, whichever device they are for."""

    def __new__(cls, device=None):
        return torch._C.Generator()


def install(patch, num_gpus, total_memory=4 << 30):
    """Gives the runtime.Machine."""
    # torch lists its tensor factories once. If it listed the simulated ones, transformers could not
    # load a model in any later test.
    with torch.device("meta"):
        torch.zeros(1)
    machine = runtime.Machine(num_gpus, total_memory)
    patch(runtime, "machine", machine)
    for name, value in _cuda_module(machine).items():
        patch(torch.cuda, name, value)
    patch(dist, "ProcessGroupNCCL", nccl.ProcessGroupNCCL)
    patch(torch, "Generator", _HostGenerator)
    _register_device(patch, machine)
    _simulate_pinning(patch)
    _adapt_the_interpreter(patch)
    return machine


def choose_the_gpu(patch, ops):
    """Under TRITON_INTERPRET=1, `ops.choose` would put the `cuda` back end on the CPU."""
    choose = ops.choose

    def without_the_interpreter(*args, **options):
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            return choose(*args, **options)

    patch(ops, "choose", without_the_interpreter)


def _cuda_module(machine):
    def set_device(device):
        if not isinstance(device, int) and torch.device(device).index is None:
            raise ValueError(f"Expected a torch.device with a specified index, but got: {device}")
        machine.thread.device = machine.open_context(device).index

    @contextlib.contextmanager
    def on_device(device):
        previous, machine.thread.device = machine.thread.device, machine.open_context(device).index
        try:
            yield
        finally:
            machine.thread.device = previous

    def properties(device=None):
        """An H100 in all but size. With four SMs, small shapes reach unsplit kernels too."""
        gpu = machine.gpu(device)
        return SimpleNamespace(
            name="Simulated GPU", major=9, minor=0, multi_processor_count=4,
            total_memory=gpu.memory.total, uuid=uuid.UUID(int=gpu.index + 1),
            L2_cache_size=1 << 16, shared_memory_per_block_optin=227 << 10,
        )  # fmt: skip

    def mem_get_info(device=None):
        memory = machine.open_context(device).memory
        return memory.free, memory.total

    def empty_cache():
        for gpu in machine.gpus:
            gpu.memory.empty_cache()

    def reset_peak_memory_stats(device=None):
        memory = machine.gpu(device).memory
        memory.peak_allocated = memory.allocated

    def set_sync_debug_mode(mode):
        machine.waiting_is_an_error = mode == "error"

    return {
        "_lazy_init": lambda: None,
        "_sleep": lambda cycles: None,
        "init": lambda: None,
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "device_count": lambda: len(machine.gpus),
        "current_device": lambda: machine.thread.device,
        "set_device": set_device,
        "device": on_device,
        "get_device_properties": properties,
        "get_device_name": lambda device=None: properties(device).name,
        "get_device_capability": lambda device=None: (9, 0),
        "mem_get_info": mem_get_info,
        "memory_reserved": lambda device=None: machine.gpu(device).memory.reserved,
        "memory_allocated": lambda device=None: machine.gpu(device).memory.allocated,
        "max_memory_allocated": lambda device=None: machine.gpu(device).memory.peak_allocated,
        "reset_peak_memory_stats": reset_peak_memory_stats,
        "empty_cache": empty_cache,
        "synchronize": lambda device=None: machine.wait(machine.open_context(device), False),
        "set_sync_debug_mode": set_sync_debug_mode,
        "Stream": runtime.Stream,
        "stream": runtime.use_stream,
        "set_stream": runtime.set_stream,
        "current_stream": machine.stream,
        "default_stream": lambda device=None: machine.gpu(device).default_stream,
        "Event": runtime.Event,
        "CUDAGraph": runtime.CUDAGraph,
        "graph": runtime.graph,
        "graph_pool_handle": memory.Pool,
        "is_current_stream_capturing": lambda: machine.stream().graph is not None,
    }


def _register_device(patch, machine):
    """Makes torch's C++ code accept the `cuda` device, and create DeviceTensors for it."""
    # Indexing and copying need a device guard, which no Python API can register. This takes the
    # CPU's, which does nothing.
    c10 = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[_CUDA] = guards[_CPU]
    to = torch.Tensor.to

    def to_current_device(x, *args, **options):
        """That guard cannot say which device a plain "cuda" means."""

        def with_index(value):
            is_device = isinstance(value, str | torch.device) and str(value) == "cuda"
            return machine.stream().device if is_device else value

        options = {name: with_index(value) for name, value in options.items()}
        return to(x, *map(with_index, args), **options)

    patch(torch.Tensor, "to", to_current_device)
    patch(torch.Tensor, "cuda", lambda x, device=None: to(x, machine.stream(device).device))

    def create(op, *args, **options):
        return tensors.compute(machine.gpu(options.get("device")), op, args, options)

    library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does
    patch(tensors, "library", library)
    with warnings.catch_warnings(action="ignore"):  # a CUDA build has these kernels already
        for name in _FACTORIES:
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(name, partial(create, op), "CUDA")
        library.impl("copy_", tensors.copy, "CUDA")  # torch.tensor() bypasses __torch_dispatch__


def _simulate_pinning(patch):
    def create(factory, *args, pin_memory=False, **options):
        x = factory(*args, **options)
        return tensors.mark_pinned(x) if pin_memory else x

    def pin(x):
        return x if tensors.is_pinned(x) else tensors.mark_pinned(x.clone())

    patch(torch.Tensor, "pin_memory", pin)
    patch(torch.Tensor, "is_pinned", tensors.is_pinned)
    for name in ("empty", "zeros"):
        patch(torch, name, partial(create, getattr(torch, name)))


def _adapt_the_interpreter(patch):
    from triton.runtime import interpreter  # only now, as TRITON_INTERPRET is read on import

    from support.simulated_cuda import bfloat16

    bfloat16.install(patch)
    # Checking integers for overflow takes much of the interpreter's time, and it reports none.
    builder = interpreter.interpreter_builder
    patch(builder, "options", replace(builder.options, sanitize_overflow=False))
    interpret, patch_tensor = interpreter.InterpretedFunction.run, interpreter._patch_lang_tensor

    patch_language, patched_modules = interpreter._patch_lang, set()

    def run(kernel, *args, **options):
        def launch(*args, **options):
            patched_modules.clear()
            return interpret(kernel, *args, **options)

        return tensors.launch_kernel(launch, *args, **options)

    def once_per_launch(function):
        """The interpreter would patch all of triton.language again at each call in a kernel."""
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            return patch_language(function)

    def with_loop_bounds(tensor, scope):
        """Triton 3.6 reads a loop's bound in a way that numpy 2.4 no longer allows."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    patch(interpreter.InterpretedFunction, "run", run)
    patch(interpreter, "_patch_lang", once_per_launch)
    patch(interpreter, "_patch_lang_tensor", with_loop_bounds)
