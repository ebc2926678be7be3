"""Whole steps on the `cuda` back end, against transformers."""

import multiprocessing

import pytest
import torch

from shardline_proto import shard_pb2 as pb
from shardline_shard import ops
from shardline_shard.common.errors import LoadError
from shardline_shard.models import loader
from shardline_shard.ops.cuda import CudaOps
from shardline_shard.ops.cuda.kernels import attention, head_linear, lora, rowwise, sample, scan
from shardline_shard.runner import cuda_graphs
from shardline_shard.runner.load import load
from shardline_shard.runner.memory import measure_cache_bytes
from shardline_shard.runner.self_check import _Checks, self_check
from support import families, models, oracle, ranked
from support.cases import LONG
from support.three_prompts import CONFIG, PROMPTS, check, decoding, generate, started


@pytest.mark.parametrize(
    ("quantize", "tolerance"),
    [(None, 0.05), pytest.param("int8", 0.05, marks=LONG), pytest.param("int4", 0.3, marks=LONG)],
)
def test_llama(llama, dtype, quantize, tolerance):
    model = load(llama, dtype, quantize, "cuda")
    assert model.decoder.ops.name.startswith("cuda/")
    check(model, llama, tolerance)


def test_gpt2_whose_float32_becomes_float16(tmp_path):
    model = load(models.gpt2(tmp_path), kernels="cuda")
    assert model.dtype == torch.float16
    check(model, tmp_path, 0.05)


def test_the_reference_on_whichever_device_there_is(llama):
    model = load(llama, "float32", "int8", "reference")
    assert (model.decoder.ops.device.type == "cuda") == torch.cuda.is_available()
    check(model, llama, 0.05)


def test_penalties_count_the_tokens_that_the_device_fed_back(llama):
    sampling = pb.Sampling(
        top_p=1, typical_p=1, repetition_penalty=1, frequency_penalty=30, logit_bias={5: 100, 6: 80}
    )
    outputs = generate(load(llama, kernels="cuda"), sampling)[0]
    assert [token for token, _ in outputs[-5:]] == [5, 6, 5, 6, 5]


def test_a_draft_is_checked_in_the_decoding_pass_and_a_wrong_token_leaves_no_trace(llama):
    model = load(llama, kernels="cuda")
    runner, steps = started(model)
    truth = [runner.step(step) for step in steps]
    truth = [truth[1].tokens[0], *(runner.step(step).tokens[0] for step in decoding(3))]
    runner, steps = started(model)
    for step in steps:
        runner.step(step)
    runner._buckets.tiled = None
    draft = pb.Draft(slot=1, start=7, tokens=[truth[1], truth[2] ^ 1])
    assert runner.step(pb.Step(chunks=[1, 6, 3, 3], drafts=[draft])).tokens[:2] == truth[1:3]
    assert runner.step(pb.Step(chunks=[1, 8, 1, 1])).tokens == truth[3:]


def test_a_mask_holds_for_its_own_step_and_slot(llama):
    runner, steps = started(load(llama, kernels="cuda"))
    for step in steps:
        runner.step(step)
    only = pb.Masks(slots=[1], bits=(1 << 77).to_bytes(-(-CONFIG.vocab_size // 32) * 4, "little"))
    first, second = decoding(2)
    masked, free = runner.submit(first, lambda: only)().tokens, runner.step(second).tokens
    assert masked[0] == 77 and 77 not in (*masked[1:], *free)  # slot 1 has the first row


def test_padding_rows_write_to_no_live_block_and_no_live_slot(llama):
    runner, steps = started(load(llama, kernels="cuda"))
    cache = runner.caches.by_layer[0].kv.data.zero_().flatten(0, 1)

    def written_by(step):
        cache[CONFIG.blocks * 16 :] = 0  # the spare block
        before = cache.clone()
        runner.step(step)
        return (cache != before).flatten(1).any(1).nonzero()[:, 0].tolist()

    runner.step(steps[0])
    prompt = [*range(0, 5), *range(16 + 10, 32)]  # 13 rows in all, which no bucket has
    assert written_by(steps[1]) == [*prompt, 3 * 16 + 5, 5 * 16 + 9, CONFIG.blocks * 16]
    tokens = runner.slots.tokens.clone()
    assert 3 not in runner.buckets
    assert written_by(*decoding(1)) == [0 * 16 + 5, 3 * 16 + 6, 5 * 16 + 10, CONFIG.blocks * 16]
    assert {(0, 22), (1, 7), (2, 11)} >= set(
        map(tuple, (runner.slots.tokens != tokens).nonzero().tolist())
    )


@pytest.mark.full
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a GPU for each shard")
def test_two_processes_over_nccl_or_without_gpus_over_gloo(llama):
    with multiprocessing.get_context("spawn").Pool(2) as pool, multiprocessing.Manager() as manager:
        port = manager.Queue()
        ranks = [
            pool.apply_async(ranked.generate, (llama, rank, port, PROMPTS[0])) for rank in (0, 1)
        ]
        first, _ = [rank.get(timeout=240) for rank in ranks]
    oracle.check(oracle.cached(llama), PROMPTS[0], first, 0.05)


def wrong(honest):
    return lambda *args: honest(*args) * 1.1


def wrong_unless_replaced(honest):
    def matmul(ops, *args, **options):
        return honest(ops, *args, **options) * (1 if "linear" in ops.fallbacks else 1.1)

    return matmul


def crashing(honest):
    def crash(*args):
        raise RuntimeError("PTX assembly failed")

    return crash


@pytest.mark.parametrize(
    ("name", "module", "function", "fault"),
    [
        pytest.param("norm", rowwise, "add_norm", wrong, marks=LONG),
        pytest.param("activation", rowwise, "activate", crashing, marks=LONG),
        ("linear", CudaOps, "_matmul", wrong_unless_replaced),
        pytest.param("adapters", lora, "apply_adapters", crashing, marks=LONG),
        pytest.param("attention", attention, "attend", wrong, marks=LONG),
        pytest.param("sampling", sample, "sample", lambda honest: lambda *args: None, marks=LONG),
    ],
)
def test_a_kernel_that_fails_its_self_check(
    llama, monkeypatch, caplog, name, module, function, fault
):
    monkeypatch.setattr(module, function, fault(getattr(module, function)))
    with pytest.raises(LoadError, match=f"{name} failed its self-check"):
        load(llama, quantize="int8", kernels="cuda")
    chosen = ops.choose("cuda", "auto", 0)
    monkeypatch.setattr(ops, "choose", lambda *_: chosen)
    model = load(llama, quantize="int8", kernels="auto")
    assert model.decoder.ops.fallbacks == {name} and f"{name} failed its self-check" in caplog.text
    check(model, llama, 0.05)


@pytest.mark.parametrize("family", ["smollm3", "lfm2"])
def test_the_self_check_covers_every_kind_of_layer(tmp_path, monkeypatch, family):
    """SmolLM3's last layer has no RoPE, and LFM2's has no attention."""
    families.write(family, tmp_path, use_sliding_window=False)
    checks = _Checks(loader.load(tmp_path, kernels="cuda"))
    ropes = []
    monkeypatch.setattr(checks, "_attend", lambda _, rope: ropes.append(bool(rope)) or ())
    list(checks.attention())
    assert sorted(ropes) == ([False, True] if family == "smollm3" else [True])
    assert bool(list(checks.short_conv())) == (family == "lfm2")


@pytest.mark.parametrize(
    ("family", "kernel", "module", "function"),
    [
        ("qwen3_5", "scan", scan, "scan"),
        ("granitemoehybrid", "scan", scan, "scan"),
        ("deepseek_v3", "head_linear", head_linear, "head_linear"),
    ],
)
def test_the_self_check_finds_a_wrong_scan_or_head_matmul(
    tmp_path, monkeypatch, family, kernel, module, function
):
    families.write(family, tmp_path)
    model, right = loader.load(tmp_path, kernels="cuda"), getattr(module, function)
    for name in vars(_Checks):
        if not name.startswith("_") and name not in (kernel, "short_conv"):
            monkeypatch.setattr(_Checks, name, lambda _: ())
    self_check(model, strict=True)
    monkeypatch.setattr(module, function, lambda *args: right(*args) * 1.1)
    self_check(model, strict=False)
    assert model.decoder.ops.fallbacks == {kernel}


def test_types_that_the_kernels_lack_are_refused(llama):
    with pytest.raises(LoadError, match="--dtype float16"):
        load(llama, "float32", kernels="cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_no_step_waits_and_the_measured_pool_fits(llama):
    model = load(llama)
    cache_bytes = measure_cache_bytes(model, 4, 64, shards=1, cuda_fraction=0.5)
    assert 0 < cache_bytes < torch.cuda.mem_get_info()[1] / 2
    runner, steps = started(model)
    torch.cuda.set_sync_debug_mode("error")
    try:
        pending = [runner.submit(step) for step in steps + decoding(3)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(pending[-1]().tokens) == 3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_progress_grows_as_a_long_graph_runs():
    ops = CudaOps(torch.device("cuda", 0), torch.float16)
    x, weight = torch.ones(1, 32, device=ops.device).half(), ops.matrix([torch.ones(32, 32)])

    def long_pass():
        return [ops.linear(x, weight) for _ in range(40)][-1]

    (graph,) = cuda_graphs.capture({"pass": long_pass}, ops.device, lambda: None).values()
    before = ops.progress
    assert graph.replay().eq(32).all() and ops.progress > before
