"""Graphs, pinned copies, several devices and memory sizing, on simulated GPUs."""

import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from shardline_proto.link import MAX_DRAFT_SLOTS
from shardline_shard.common.errors import LoadError
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.decoder import Decoder
from shardline_shard.ops.cuda import CudaOps
from shardline_shard.ops.interface import AttentionParams, Batch, CudaSettings, Heads, KvFormat
from shardline_shard.runner import cuda_inputs, device, memory, warm_up
from shardline_shard.runner.load import load
from shardline_shard.runner.self_check import _Checks
from support import models, oracle
from support.server import Server
from support.three_prompts import PROMPTS, check, decoding, started

GPU = torch.device("cuda", 0)


@pytest.fixture
def idle(simulated):
    """Simulated GPUs that skip Triton's kernels, for tests that look at no result."""
    simulated.runs_kernels = False
    return simulated


@pytest.fixture
def only_graphs_are_checked(monkeypatch):
    for name in vars(_Checks):
        if not name.startswith("_") and name != "graphs":
            monkeypatch.setattr(_Checks, name, lambda _: ())


def during_capture(monkeypatch, action):
    hidden = Decoder.hidden

    def action_and_pass(decoder, tokens, *args):
        if torch.cuda.is_current_stream_capturing():
            action(tokens)
        return hidden(decoder, tokens, *args)

    monkeypatch.setattr(Decoder, "hidden", action_and_pass)


@pytest.mark.parametrize("float_type", ["float16", "bfloat16"])
def test_replayed_steps_agree_with_transformers(simulated, llama, monkeypatch, float_type):
    monkeypatch.setattr(cuda_inputs, "_MIN_HEAD_ROWS", 8)  # a prompt replays one graph many times
    model = load(llama, float_type)
    assert (model.decoder.ops.device, model.decoder.ops.dtype) == (GPU, getattr(torch, float_type))
    check(model, llama, 0.05)
    assert simulated.counts["replays"] == (1 + 3) + (1 + 2) + 4 * 2


def test_a_mixed_step_is_one_upload_two_replays_and_a_download(idle, llama):
    runner, (first, mixed) = started(load(llama))
    runner.step(first)
    torch.cuda.set_sync_debug_mode("error")
    for step in mixed, *decoding(1):
        idle.counts.clear()
        runner.submit(step)
        assert idle.counts == {"uploads": 1, "replays": 2, "launches": 2}  # those two copies


def test_each_pass_has_a_batch_of_its_own(idle, llama, monkeypatch):
    """Attention keeps its plan there, which a graph must compute for itself."""
    batches, hidden = [], Decoder.hidden
    monkeypatch.setattr(Decoder, "hidden", lambda *args: batches.append(args[2]) or hidden(*args))
    started(load(llama))
    assert len(set(map(id, batches))) == len(batches) > 1


def test_a_result_is_awaited_without_a_context_on_another_gpu(idle, llama):
    runner, steps = started(load(llama, device_index=1))
    with ThreadPoolExecutor(1) as grpc_thread:
        assert len(grpc_thread.submit(runner.submit(steps[0])).result().tokens) == 24
    assert idle.contexts == [1]


def test_progress_counts_what_the_gpu_has_finished(simulated):
    ops = CudaOps(GPU, torch.float16)
    x, weight = torch.ones(1, 32, device=GPU).half(), ops.matrix([torch.ones(32, 32)])

    def long_step():
        for _ in range(40):
            ops.linear(x, weight)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        long_step()
    for launch in long_step, graph.replay:
        before = ops.progress
        launch()
        assert ops.progress == before
        torch.cuda.synchronize()
        assert ops.progress > before


def test_progress_grows_while_graphs_are_captured(idle, llama, monkeypatch):
    model, seen = load(llama), []
    during_capture(monkeypatch, lambda _: seen.append(model.decoder.ops.progress))
    started(model)
    assert len(set(seen)) == len(seen) > 1


def test_a_capture_that_cuda_rejects_ends_the_self_check(
    idle, llama, monkeypatch, only_graphs_are_checked
):
    during_capture(monkeypatch, lambda x: x.sum().item())
    with pytest.raises(LoadError, match=r"not permitted when .*; pass --cuda-graphs 0$"):
        load(llama)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert not device.is_usable(GPU)


def test_after_any_other_error_in_a_capture_the_self_check_falls_back(
    idle, llama, monkeypatch, only_graphs_are_checked
):
    during_capture(monkeypatch, lambda _: 1 / 0)
    model = load(llama)
    assert model.decoder.ops.fallbacks == {"graphs"} and gc.isenabled()
    runner, steps = started(model)
    assert len(runner.step(steps[0]).tokens) == 24 and not idle.counts["replays"]


def test_with_graphs_off_the_self_check_captures_none(idle, llama, only_graphs_are_checked):
    model = load(llama, cuda_settings=CudaSettings(graphs=False))
    started(model)
    assert model.decoder.ops.fallbacks == {"graphs"} and not idle.counts["captures"]


def test_the_collector_frees_no_old_graph_during_a_capture(idle, llama, monkeypatch):
    model = load(llama)
    old_runners = [started(model)]

    def make_garbage(_):
        if old_runners:
            cycle = [old_runners.pop()]
            cycle.append(cycle)
            del cycle
            assert [[] for _ in range(10 * gc.get_threshold()[0])]  # enough to start the collector

    during_capture(monkeypatch, make_garbage)
    runner, steps = started(model)
    assert len(runner.step(steps[0]).tokens) == 24


def test_the_warm_up_runs_on_the_stream_that_captures(idle, llama, monkeypatch):
    """Otherwise cuBLAS's workspace comes from the graphs' memory, which is then never freed."""
    model, workspaces = load(llama), []
    during_capture(monkeypatch, lambda _: workspaces.append(torch.cuda.current_stream().workspace))
    started(model)
    assert workspaces[0] is not None


@pytest.mark.parametrize("with_draft", [False, True])
def test_the_measured_cache_leaves_room_for_the_largest_step(
    idle, llama, tmp_path, monkeypatch, with_draft
):
    monkeypatch.setattr(cuda_inputs, "_TOKEN_BUCKETS", (16,))  # longer steps run eagerly
    monkeypatch.setattr(memory, "_MARGIN_BYTES", 0)
    model = load(models.llama(tmp_path, num_hidden_layers=1, intermediate_size=16384))
    draft = load(llama) if with_draft else None
    cache_bytes = memory.measure_cache_bytes(model, 2, 256, 1, 0.5, draft)
    cache_bytes += memory._draft_cache_bytes(draft) if draft else 0

    config = warm_up.config(model, 2, 256)
    runner = device.runner(model, config, TensorParallelGroup())
    draft_config = draft and warm_up.config(draft, MAX_DRAFT_SLOTS, 256)
    drafter = draft and device.runner(draft, draft_config, TensorParallelGroup())
    for step in warm_up.steps(config):
        runner.step(step)
    free, total = torch.cuda.mem_get_info()
    assert 0 <= free - cache_bytes - total / 2 < 8 << 20
    del drafter


def test_the_reference_attention_never_holds_all_scores(simulated):
    ops, heads, rows = CudaOps(GPU, torch.float16), Heads(8, 1, 16, 8), 1024
    ops.fallbacks.add("attention")
    cache = ops.allocate_kv_cache(rows // 16, heads, KvFormat("float16"))
    positions, params = torch.arange(rows, device=GPU), AttentionParams(heads, 1)
    batch = Batch(positions, positions * 0, positions[None, : rows // 16])
    qkv = torch.ones(rows, 10 * 16, device=GPU)
    assert ops.attend(ops.store_kv(qkv, params, cache, batch), params, cache, batch).eq(1).all()
    assert torch.cuda.max_memory_allocated() < heads.query * rows * rows * 4


def test_the_self_check_blames_no_kernel_for_a_lack_of_memory(idle, llama, monkeypatch, caplog):
    monkeypatch.setattr(_Checks, "norm", lambda _: [torch.empty(1 << 40, device=GPU)])
    with pytest.raises(LoadError, match="too little memory"):
        load(llama)
    assert "failed its self-check" not in caplog.text


@pytest.mark.full
@pytest.mark.skipif(torch.cuda.is_available(), reason="torch has a GPU already")
def test_a_server_with_a_shard_on_each_of_two_gpus(llama):
    folder = Path(__file__).parents[1] / "support" / "simulated_gpu"
    env = {"PYTHONPATH": str(folder), "SIMULATED_GPUS": "2"}
    flags = "--max-batch-prefill-tokens=16", "--max-concurrent-requests=2", "--max-total-tokens=64"
    with Server.serve(llama, *flags, env=env) as server:
        info = server.client.info()
        assert (info.kernels, info.fallbacks) == ("cuda/sm_90", [])
        assert len(server.children()) == 1 + 2  # the router, and a shard for each GPU
        result = oracle.through(server.client)(PROMPTS[0], 4)
    oracle.check(oracle.cached(llama), PROMPTS[0], result, 0.05)
