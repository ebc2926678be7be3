"""One of two processes in an `NcclGroup`, with gloo standing in for NCCL."""

import os
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from shardline_proto import shard_pb2 as pb
from shardline_shard.distributed import nccl
from shardline_shard.distributed.rendezvous import Rendezvous
from shardline_shard.ops.cuda import CudaOps

WIDTHS = [3, 5]


class GlooAsNccl:
    """gloo has the same collectives as NCCL, but cannot abort, so that part is imitated."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, nccl_options):
        self.error_handling = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING")
        self.reduced = []
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        gloo = dist.ProcessGroupGloo(store, rank, size, options)
        self._gloo, self._aborted, self.abort_calls = gloo, threading.Event(), 0
        self.broadcast, self._allgather_base = gloo.broadcast, gloo._allgather_base

    def allreduce(self, tensors, options):
        self.reduced += tensors
        work = self._gloo.allreduce(tensors, options)
        while not work.is_completed():
            if self._aborted.wait(0.001):
                raise dist.DistBackendError("NCCL communicator was aborted")
        return None  # as NCCL does for a call on the current stream

    def abort(self):
        """Never returns, as NCCL's does not while a CUDA graph still uses the communicator."""
        self.abort_calls += 1
        self._aborted.set()
        threading.Event().wait()


def logits(rank):
    return torch.arange(2.0 * WIDTHS[rank]).view(2, -1) + 100 * rank


def ordered_term(rank):
    return torch.randn(3, 7, generator=torch.Generator().manual_seed(rank))


def _abort_a_join(group):
    """Gives the seconds that it took. The other rank never joins."""
    start = time.monotonic()
    threading.Timer(0.05, group.abort).start()
    with pytest.raises(ConnectionAbortedError):
        group.join()
    group.wait_until_released()
    return time.monotonic() - start


def run(rank, port_queue, parent):
    """Sends what each collective gave this rank to the pipe `parent`, then waits to be ended."""
    dist.ProcessGroupNCCL = GlooAsNccl
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"  # as NVIDIA's images do
    rendezvous = Rendezvous(rank, 2, "127.0.0.1", Path("/nonexistent"))
    if rank == 0:
        port_queue.put(rendezvous.port)
    port = port_queue.get() if rank else rendezvous.port

    def new_group(session, deterministic=False):
        allocate = pb.Allocate(
            session=session, reduce_dtype="bfloat16", nccl=True, hosts=["127.0.0.1"] * 2, port=port
        )
        return rendezvous.group(allocate, torch.device("cpu"), deterministic)

    group, ordered = new_group("1"), new_group("2", deterministic=True)
    group.join()
    ordered.join()

    results = {"error handling": group._nccl.error_handling}
    x = torch.tensor([1.0, 10.0], dtype=torch.bfloat16) * (rank + 1)
    summed = CudaOps(x.device, x.dtype).all_reduce(x, group)
    results["16-bit sum"] = summed.tolist(), summed is x is group._nccl.reduced[-1]
    nccl._GATHERED_VALUES = 10  # so that these take several pieces
    terms = [ordered_term(rank), ordered_term(rank).bfloat16()]
    for term in terms:
        ordered.all_reduce(term)
    results["ordered sums"] = [term.tolist() for term in terms], len(ordered._nccl.reduced)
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
        results["aborted join"] = _abort_a_join(new_group("3"))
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
    except ConnectionError:
        raised = True
    for aborter in aborters:
        aborter.join(10)
    calls = len(group._nccl.reduced)
    with pytest.raises(ConnectionAbortedError):
        group.all_reduce(torch.zeros(4))
    return {
        "later calls": len(group._nccl.reduced) - calls,
        "the wait raised": raised,
        "callers blocked": sum(aborter.is_alive() for aborter in aborters),
        "calls to NCCL": group._nccl.abort_calls,
    }
