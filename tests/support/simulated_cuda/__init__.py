"""Simulated NVIDIA GPUs, on which the `cuda` back end runs unchanged.

Tensors on `cuda:N` keep their values in host memory. torch's operations run on the CPU, and
kernels in Triton's interpreter. Around that, the simulation keeps CUDA's rules:

    tensors.py   no operation mixes devices, and reading a result on the host waits for the device
    runtime.py   copies through pinned memory finish only at a wait; a graph replays what it
                 captured, on the same addresses; each thread has a current device
    memory.py    a caching allocator, whose new and freed tensors hold NaN
    bfloat16.py  bfloat16 in the interpreter
    nccl.py      NCCL's collectives, over gloo
    int4.py      torch's int4 matmul, with the checks of its CUDA version
    xqa.py       FlashInfer's paged attention, which a test installs by itself
    api.py       puts all this in torch's place

It knows nothing of speed, of races between streams, or of other processes' use of the same GPU.

In a test, use the `simulated` fixture of tests/cuda/conftest.py. For whole processes, set
PYTHONPATH=tests/support/simulated_gpu and SIMULATED_GPUS=<count>. The warm-up runs every bucket in
the interpreter, so give a server a small --max-batch-prefill-tokens and --max-concurrent-requests.
SIMULATED_WITHOUT_SELF_CHECK=1 halves a shard's start.
"""

import importlib.util
import os
import sys


def simulate_from_environment():
    """It imports nothing yet, as the launcher and the router never need torch."""
    count = int(os.environ.get("SIMULATED_GPUS") or 0)
    if not count or os.environ.get("TRITON_INTERPRET") == "0":  # a process that compiles kernels
        return
    os.environ["TRITON_INTERPRET"] = "1"

    def install(_):
        from support.simulated_cuda import api

        api.install(setattr, count)

    def choose_the_gpu(ops):
        from support.simulated_cuda import api

        api.choose_the_gpu(setattr, ops)

    def skip_the_self_check(module):
        module.self_check = lambda *_, **__: None

    hooks = {
        "torch": install,
        "shardline_shard.ops": choose_the_gpu,
        "shardline_shard.common.gpus": lambda gpus: setattr(gpus, "visible_gpus", lambda: count),
    }
    if os.environ.get("SIMULATED_WITHOUT_SELF_CHECK"):
        hooks["shardline_shard.runner.self_check"] = skip_the_self_check
    sys.meta_path.insert(0, _AfterImport(hooks))


class _AfterImport:
    """An import finder that calls a function with each of some modules, once it has loaded."""

    def __init__(self, hooks):
        self._hooks, self._searching = hooks, False

    def find_spec(self, name, *_):
        if name not in self._hooks or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        load = spec.loader.exec_module

        def load_and_call(module):
            load(module)
            self._hooks.pop(name)(module)

        spec.loader.exec_module = load_and_call
        return spec
