"""One of two processes in an `NcclGroup`, with gloo standing in for NCCL."""

import threading
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

from shardline_proto import shard_pb2 as pb
from shardline_shard.distributed.nccl import NcclGroup
from shardline_shard.distributed.rendezvous import Rendezvous

WIDTHS = [3, 5]


class GlooAsNccl:
    """gloo has the same collectives as NCCL, but cannot abort, so that part is imitated."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, nccl_options):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        gloo = dist.ProcessGroupGloo(store, rank, size, options)
        self._gloo, self._aborted, self.abort_calls = gloo, threading.Event(), 0
        self.broadcast, self._allgather_base = gloo.broadcast, gloo._allgather_base

    def allreduce(self, tensors):
        work = self._gloo.allreduce(tensors)
        while not work.is_completed():
            if self._aborted.wait(0.001):
                raise dist.DistBackendError("NCCL communicator was aborted")
        return work

    def abort(self):
        """Never returns, as NCCL's does not while a CUDA graph still uses the communicator."""
        self.abort_calls += 1
        self._aborted.set()
        threading.Event().wait()


def logits(rank):
    return torch.arange(2.0 * WIDTHS[rank]).view(2, -1) + 100 * rank


def run(rank, port_queue, parent):
    """Sends what each collective gave this rank to the pipe `parent`, then waits to be ended."""
    dist.ProcessGroupNCCL = GlooAsNccl
    NcclGroup._device = lambda _: torch.device("cpu")
    rendezvous = Rendezvous(rank, 2, "127.0.0.1", Path("/nonexistent"))
    if rank == 0:
        port_queue.put(rendezvous.port)
    port = port_queue.get() if rank else rendezvous.port
    allocate = pb.Allocate(session="1", reduce_dtype="bfloat16", hosts=["127.0.0.1"] * 2, port=port)
    group = rendezvous.group(allocate, torch.device("cuda"))
    group.join()

    results = {}
    for name, exact in [("rounded sum", False), ("exact sum", True)]:
        x = torch.tensor([1 + 2**-10, 10.0]) * (rank + 1)
        group.all_reduce(x, exact)
        results[name] = x.tolist()
    gathered = group.gather(logits(rank), WIDTHS)
    results["gather"] = None if gathered is None else gathered.tolist()
    tokens = torch.tensor([7, 8], dtype=torch.int32) + 10 * rank
    group.broadcast(tokens)
    results["broadcast"] = tokens.tolist()
    if rank == 0:
        results["abort"] = _abort_a_wait(group)
    parent.send(results)
    parent.recv()


def _abort_a_wait(group):
    """The other rank is alive, but never takes part in this all-reduce."""
    aborters = [threading.Timer(0.05, group.abort) for _ in range(2)]
    for aborter in aborters:
        aborter.start()
    raised = False
    try:
        group.all_reduce(torch.zeros(4))
    except dist.DistBackendError:
        raised = True
    for aborter in aborters:
        aborter.join(10)
    return {
        "the wait raised": raised,
        "callers blocked": sum(aborter.is_alive() for aborter in aborters),
        "calls to NCCL": group._nccl.abort_calls,
    }
