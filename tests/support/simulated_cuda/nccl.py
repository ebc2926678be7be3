"""Stands in for torch's ProcessGroupNCCL. Its collectives run over gloo, and can be captured."""

import os
import threading
import time
from types import SimpleNamespace

import torch.distributed as dist

from support.simulated_cuda import runtime


class ProcessGroupNCCL:
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options=None):
        place = f"GPU {runtime.machine.gpu().index} of {os.environ.get('NCCL_HOSTID')}"
        store.set(f"place {rank}", place)
        if len({store.get(f"place {other}") for other in range(size)}) < size:
            raise dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected")
        gloo_options = dist.ProcessGroupGloo._Options()
        gloo_options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self._gloo = dist.ProcessGroupGloo(store, rank, size, gloo_options)
        self._aborted = threading.Event()

    def allreduce(self, tensors, options):
        return self._launch(lambda x: self._gloo.allreduce([x]), *tensors)

    def broadcast(self, tensors, options):
        return self._launch(lambda x: self._gloo.broadcast(x, options.rootRank), *tensors)

    def _allgather_base(self, received, x, options):
        return self._launch(self._gloo._allgather_base, received, x)

    def abort(self):
        self._aborted.set()

    def _launch(self, start, *tensors):
        def run(*values):
            work = start(*values)
            while not work.is_completed():
                if self._aborted.is_set():
                    raise dist.DistBackendError("NCCL communicator was aborted")
                time.sleep(0.0005)
            work.wait()

        if not all(x.is_cuda and x.is_contiguous() for x in tensors):
            raise ValueError("Tensors must be CUDA, dense and contiguous")
        runtime.machine.launch(tensors[0].gpu, run, *(x.host_values for x in tensors))
        return SimpleNamespace(wait=lambda: True)
