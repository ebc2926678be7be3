"""Two shards as real processes on one GPU: over gloo, and over NCCL's socket transport.

Without a GPU they run on a simulated one, where gloo stands in for NCCL.
"""

import contextlib
import os
import sys
import tempfile

import pytest
import torch

from support import models, oracle, traffic
from support.cases import long
from support.server import ROOT, Process, Server, wait_for

REAL = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
PROGRAM = sys.executable, "-m", "shardline"
START_SECONDS, REPLY_SECONDS = (240, 60) if REAL else (900, 600)  # a first start compiles kernels
# The ranks take turns on a real GPU, so a step takes tens of milliseconds.
STREAMS, PROMPT, REPLY, STEP_TOKENS = (4, (20, 70), 100, 32) if REAL else (2, (3, 6), 8, 4)
REQUESTS = traffic.requests(STREAMS, PROMPT, max_tokens=REPLY)
LIMITS = f"--max-concurrent-requests={STREAMS}", f"--max-batch-prefill-tokens={STEP_TOKENS}"
ROUTER_FLAGS = "--kv-cache-tokens=2048", "--max-total-tokens=512"
ONE_GPU = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
if not torch.cuda.is_available():
    ONE_GPU = {"PYTHONPATH": str(ROOT / "tests/support/simulated_gpu"), "SIMULATED_GPUS": "1"}
    ONE_GPU["SIMULATED_WITHOUT_SELF_CHECK"] = "1"
ONLY_LOOPBACK = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_DEBUG": "WARN",
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return models.llama(tmp_path_factory.mktemp("llama"), num_hidden_layers=2 if REAL else 1)


class NcclReplica:
    """A router and two shards, which NCCL_HOSTID makes NCCL take for two hosts."""

    def __init__(self, stack, model, *shard_flags):
        self._stack, self._flags = stack, (f"--model-id={model}", *LIMITS, *shard_flags)
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self._addresses = [f"unix:{folder}/{rank}" for rank in (0, 1)]
        self.shards = [self.start(rank) for rank in (0, 1)]
        flags = f"--shards={','.join(self._addresses)}", *LIMITS, *ROUTER_FLAGS
        self.router = stack.enter_context(Server("router", model, *flags, program=PROGRAM))
        self.wait_ready()

    def start(self, rank):
        flags = f"--rank={rank}", f"--listen={self._addresses[rank]}", "--shards-per-gpu=2"
        env = ONE_GPU | ONLY_LOOPBACK | {"NCCL_HOSTID": f"host-{rank}"}
        shard = Process("shard", "--num-shard=2", *flags, *self._flags, env=env, program=PROGRAM)
        return self._stack.enter_context(shard)

    def wait_ready(self):
        def is_ready():
            for rank, shard in enumerate(self.shards):
                assert shard.popen.poll() is None, f"rank {rank} exited:\n{shard.log[-3000:]}"
            return self.router.health() == 200

        wait_for(lambda: is_ready() or all("is ready" in s.log for s in self.shards), START_SECONDS)
        wait_for(is_ready, REPLY_SECONDS)

    def through_a_kill(self, rank):
        """The other rank has to abort its collectives, free its graphs and join a new group."""
        streams = start_streams(self.router)
        self.shards[rank].popen.kill()
        self.shards[rank].popen.wait()
        wait_for(lambda: self.router.health() != 200, REPLY_SECONDS)
        assert streams.open, "the replies ended before the kill"
        self.shards[rank] = self.start(rank)
        self.wait_ready()
        return finish(streams)


@pytest.fixture
def exits():
    """Stops the processes at the end of a test, and prints their logs."""
    with contextlib.ExitStack() as stack:
        yield stack


def start_streams(server):
    streams = traffic.Streams(server.client, REQUESTS)
    wait_for(lambda: streams.tokens > REPLY // 20 * len(REQUESTS), REPLY_SECONDS)
    return streams


def finish(streams, seconds=REPLY_SECONDS):
    wait_for(lambda: not streams.open, seconds)
    return streams.finish()


def assert_like_transformers(model, traces, requests=REQUESTS):
    """A token that was lost or repeated would change the logprobs of those after it."""
    for request, trace in zip(requests, traces, strict=True):
        tokens = [token for _, token, _ in trace]
        assert len(tokens) == request["max_tokens"]
        with torch.no_grad():
            truth = oracle.logprobs(oracle.cached(model), request["input"] + [t.id for t in tokens])
        oracle.assert_close([token.logprob for token in tokens], truth[-len(tokens) :], 0.05)


def assert_runs_on(server, collective, fallbacks):
    info = server.client.info()
    assert info.kernels.startswith("cuda/sm_")
    assert (info.num_shard, info.collective, info.fallbacks) == (2, collective, fallbacks)


def test_two_shards_on_one_gpu_use_gloo_and_keep_deterministic_replies(llama, exits):
    flags = "--num-shard=2", "--deterministic", "--cuda-graphs=0", *LIMITS, *ROUTER_FLAGS
    server = exits.enter_context(Server("serve", llama, *flags, env=ONE_GPU, program=PROGRAM))
    wait_for(lambda: server.health() == 200 or "Duplicate GPU" in server.log, START_SECONDS)
    assert "Duplicate GPU" not in server.log
    requests = [request | {"max_tokens": 2} for request in REQUESTS]
    together = traffic.Streams(server.client, requests).finish()
    assert_like_transformers(llama, together, requests)
    assert traffic.one_by_one(server.client, requests[:1]) == together[:1]
    assert_runs_on(server, "gloo", ["graphs"])


@long
def test_two_shards_on_one_gpu_use_gloo_and_survive_a_kill(llama, exits):
    flags = "--num-shard=2", *LIMITS, *ROUTER_FLAGS
    server = exits.enter_context(Server("serve", llama, *flags, env=ONE_GPU, program=PROGRAM))
    wait_for(lambda: server.health() == 200, START_SECONDS)
    assert_like_transformers(llama, finish(start_streams(server)))

    (survivor, victim), streams = server.shards(), start_streams(server)
    victim.kill()
    assert_like_transformers(llama, finish(streams, START_SECONDS))
    assert server.load.recoveries == 1 and server.shards()[0] == survivor
    assert_runs_on(server, "gloo", ["graphs"])


@long
def test_nccl_runs_in_cuda_graphs(llama, exits):
    replica = NcclReplica(exits, llama)
    assert_like_transformers(llama, finish(start_streams(replica.router)))
    assert_runs_on(replica.router, "nccl", [])
    assert any(key.startswith("attention") for key in replica.router.client.info().kernel_choices)


@long
@pytest.mark.parametrize("rank", [1, 0])
def test_over_nccl_the_peer_of_a_killed_rank_stays_alive_and_rejoins(llama, exits, rank):
    replica = NcclReplica(exits, llama)
    assert_like_transformers(llama, replica.through_a_kill(rank))
    assert replica.router.load.recoveries == 1
    assert "Traceback" not in replica.shards[1 - rank].log
    assert_runs_on(replica.router, "nccl", [])


@long
def test_deterministic_replies_over_nccl_are_the_same_alone_under_load_and_through_a_kill(
    llama, exits
):
    replica = NcclReplica(exits, llama, "--deterministic")
    under_load = finish(start_streams(replica.router))
    assert_like_transformers(llama, under_load)
    alone = [finish(traffic.Streams(replica.router.client, [one]))[0] for one in REQUESTS]
    for traces in (alone, replica.through_a_kill(1)):
        # Not the traces themselves, as pytest would take minutes to show how they differ.
        assert [a == b for a, b in zip(traces, under_load, strict=True)] == [True] * len(REQUESTS)
    assert replica.router.client.info().deterministic
    assert_runs_on(replica.router, "nccl", [])
