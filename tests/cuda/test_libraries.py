"""torch's int4 matmul and FlashInfer's attention as candidates.

On a GPU these use the real libraries, and otherwise the simulated GPU's stand-ins. The times are
made up, except where a test says so.
"""

import logging
import os
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from random_model import LLAMA_8B, random_model
from shardline_proto import shard_pb2 as pb
from shardline_shard.common.errors import LoadError
from shardline_shard.models import loader
from shardline_shard.ops.cuda import (
    CudaOps,
    attention_trial,
    attention_tuner,
    matmuls,
    torch_int4,
    trial,
    tuner,
)
from shardline_shard.ops.cuda.attention_trial import AttentionTrial
from shardline_shard.ops.cuda.attention_tuner import FLASHINFER, OURS
from shardline_shard.ops.cuda.flashinfer_attention import FlashInferAttention
from shardline_shard.ops.cuda.packing import Packed
from shardline_shard.ops.cuda.torch_int4 import TwoLayouts
from shardline_shard.ops.interface import AttentionParams, Batch, Heads, KvFormat
from shardline_shard.runner import cuda_graphs, cuda_libraries, memory
from shardline_shard.runner.cuda_libraries import offer_libraries
from shardline_shard.serving.session import _kernels_of_replica
from support import models, three_prompts
from support.cases import minifloats, quantized, with_offsets

GPU, BF16 = torch.device("cuda", 0), torch.bfloat16
REAL = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
LAYER, CACHE = AttentionParams(Heads(4, 2, 64, 2), 0.2), KvFormat("bfloat16")


@pytest.fixture(autouse=True)
def gpu(request, monkeypatch, tmp_path, caplog):
    """Gives the simulated machine, if there is one. Each test starts with no stored choices."""
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    if REAL:
        return SimpleNamespace()
    from support.simulated_cuda import runtime

    monkeypatch.setattr(trial, "COLD_BYTES", 1 << 14)
    for name, small in ("COLD_BYTES", 1 << 17), ("_USUAL_CONTEXT", 20), ("_LONG_CONTEXT", 48):
        monkeypatch.setattr(attention_trial, name, small)
    monkeypatch.setattr(attention_tuner, "ROW_LIMITS", (1, 4))
    machine = runtime.machine if torch.cuda.is_available() else request.getfixturevalue("simulated")
    monkeypatch.setattr(machine, "runs_kernels", True)
    return machine


def symmetric(outputs, inputs, group, **options):
    weight = quantized(outputs, inputs, 4, group, **options)
    return replace(weight, zeros=torch.full_like(weight.zeros, 8), zero_step=1)


@pytest.mark.parametrize(
    "weight",
    [
        lambda: symmetric(24, 256, 128),
        lambda: with_offsets(quantized(40, 384, 4, 32)),
        lambda: replace(symmetric(16, 256, 64), groups=torch.randperm(256) // 64),
    ],
    ids=["symmetric", "offsets", "act-order"],
)
def test_torchs_layout_has_the_same_weights(weight):
    weight = weight()
    x, bias = torch.randn(5, weight.shape[1]).to(BF16), torch.randn(weight.shape[0]).to(BF16)
    packed, expected = Packed.of(weight, GPU, BF16), x.float() @ weight.dequantize().T + bias
    assert torch_int4.fits(packed)
    both = TwoLayouts.copy_of(packed)
    actual = torch_int4.matmul(x.to(GPU), both, bias.to(GPU), BF16)
    assert trial.row_error(actual.cpu(), expected) < 0.016
    assert both.torch_words.nbytes + both.torch_scales.nbytes == torch_int4.copy_bytes(packed)
    assert trial.Trial(both, None, actual, BF16, 8, False).seconds(torch_int4.matmul, 8) > 0


def test_torchs_format_is_not_offered_where_it_would_round_or_cannot_run():
    asymmetric = replace(w := quantized(16, 256, 4, 64), zeros=w.zeros % 16, zero_step=1)
    shapes = [symmetric(*size) for size in [(12, 256, 64), (16, 192, 64), (16, 256, 16)]]
    for weight in asymmetric, quantized(16, 256, 8, 64), minifloats(16, 256, 4, 32), *shapes:
        assert not torch_int4.fits(Packed.of(weight, GPU, BF16))
    assert not torch_int4.fits(Packed.of(symmetric(16, 256, 64), GPU, torch.float16))


@pytest.fixture
def four_bits(monkeypatch):
    """Gives a model's factory. Ours takes 1 s, and torch `seconds[outputs]` for up to 8 rows."""
    config = LLAMA_8B | {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 400}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    config |= {"head_dim": 64, "max_position_embeddings": 64}
    seconds = {256: 0.95, 128: 2, 512: 0.5}  # qkv; out and down; up

    def made_up(self, matmul, rows):
        if matmul is not torch_int4.matmul:
            return 1
        return seconds[self._weight.shape[0]] if rows <= 8 else 2

    monkeypatch.setattr(trial.Trial, "seconds", made_up)
    monkeypatch.setattr(tuner, "ROW_LIMITS", (8, 64))
    monkeypatch.setattr(tuner, "candidates", lambda *_: {"ours": matmuls.in_plain_torch})
    monkeypatch.setitem(sys.modules, "flashinfer", None)

    def create():
        torch.manual_seed(0)
        model = random_model(config, GPU, BF16, 4)
        model.decoder.ops.tuner.min_weights = 0
        return model

    return create


def copies(model):
    layers = [x for block in model.decoder.blocks for x in (block.mixer, block.feed_forward)]
    fields = [(name, x) for layer in layers for name, x in vars(layer).items()]
    parts = [(name, x.weight[0]) for name, x in fields if name in ("qkv", "out", "up", "down")]
    return [name for name, part in parts if isinstance(part.weight, TwoLayouts)]


UP_BYTES = 2 * 512 * (128 // 2 + 4)


def test_a_copy_is_kept_only_where_torch_wins_clearly(four_bits, monkeypatch):
    model, calls, matmul = four_bits(), [], torch_int4.matmul
    ops, up = model.decoder.ops, model.decoder.blocks[1].feed_forward.up.weight
    x = torch.randn(9, 128).to(GPU, BF16)
    before = ops.linear(x, up)
    offer_libraries(model, UP_BYTES)
    assert copies(model) == ["up", "up"]
    (key,) = [key for key, name in ops.kernel_choices.items() if name == torch_int4.NAME]
    assert key == "512x128 4-bit/128 zero points as bfloat16 to bfloat16, 8 rows"

    monkeypatch.setattr(torch_int4, "matmul", lambda *a: calls.append(len(a[0])) or matmul(*a))
    passes = {rows: partial(ops.linear, x[:rows], up) for rows in (9, 3)}
    for rows, graph in cuda_graphs.capture(passes, GPU, lambda: None).items():
        assert trial.row_error(graph.replay().float(), before[:rows].float()) < 0.016
    with _kernels_of_replica(ops, pb.Allocate(kernel_choices={key: "ours"})):
        ops.linear(x[:4], up)
    assert calls == [3, 3]  # the warm-up and the capture


def test_no_copy_is_made_when_memory_is_short_or_under_deterministic(four_bits, caplog):
    offer_libraries(model := four_bits(), UP_BYTES - 1)
    assert not copies(model) and "512x128" in caplog.text and "memory is short" in caplog.text
    offer_libraries(model := replace(four_bits(), deterministic=True), UP_BYTES)
    assert not copies(model) and not model.decoder.ops.kernel_choices


@pytest.mark.parametrize("function", ["_convert_weight_to_int4pack", "_weight_int4pack_mm"])
def test_a_torch_without_the_int4_kernels_is_left_alone(four_bits, monkeypatch, caplog, function):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(torch, function, lambda *_: torch._check(False, lambda: "not built"))
    offer_libraries(model := four_bits(), UP_BYTES)
    assert not copies(model) and "not built" in caplog.text
    assert torch_int4.NAME not in model.decoder.ops.kernel_choices.values()


def test_a_library_that_breaks_the_gpu_ends_the_start(four_bits, monkeypatch):
    monkeypatch.setattr(cuda_libraries, "is_usable", lambda _: False)
    with pytest.raises(LoadError, match="uninstall flashinfer-python"):
        offer_libraries(four_bits(), 0)


def test_the_copies_are_made_before_the_cache_is_sized(four_bits, monkeypatch):
    seen = []
    monkeypatch.setattr(memory, "_dry_run", lambda models, _: seen.append(copies(models[0][0])))
    free = memory._idle_gpu_bytes(GPU, 1)
    for shards, ample in (1, 2 * free), (1, free // 2), (4, free // 2):
        monkeypatch.setattr(memory, "_AMPLE_BYTES", ample)
        memory.measure_cache_bytes(four_bits(), 2, 16, shards, 1)
    assert seen == [[], ["up", "up"], []]


@pytest.fixture
def flashinfer(monkeypatch):
    if REAL and torch.cuda.get_device_capability()[0] not in (9, 10, 12):
        pytest.skip("XQA does not run on this card")
    if REAL:
        return pytest.importorskip("flashinfer")
    from support.simulated_cuda import xqa

    monkeypatch.setitem(sys.modules, "flashinfer", library := xqa.module())
    return library


@pytest.fixture
def timed(monkeypatch):
    """FlashInfer wins from two rows on. The list gets the rows of each timing."""
    timed = []

    def made_up(_, attend, rows):
        timed.append(rows)
        return 1 if isinstance(attend, FlashInferAttention) == (rows > 1) else 2

    monkeypatch.setattr(AttentionTrial, "seconds", made_up)
    return timed


def tuned(params=LAYER, format=CACHE):
    ops = CudaOps(GPU, BF16)
    ops.attention_tuner.offer_flashinfer([params], format)
    return ops


def takes_flashinfer(ops, rows, params=LAYER, format=CACHE, tiles=None):
    slots = torch.zeros(rows)
    attend = ops.attention_tuner.choose(params, format, Batch(slots, slots, slots, tiles))
    return isinstance(attend, FlashInferAttention)


@pytest.mark.parametrize("sinks", [False, True])
def test_both_attentions_are_checked_and_really_timed(flashinfer, monkeypatch, caplog, sinks):
    if not REAL:
        monkeypatch.setattr(attention_tuner, "ROW_LIMITS", (2,))
        monkeypatch.setattr(attention_trial, "_LAYERS", 1)
    params = replace(LAYER, sinks=(torch.randn(4) + 3).to(GPU) if sinks else None)
    ops = tuned(params)
    assert "FlashInfer is not used" not in caplog.text
    with _kernels_of_replica(ops, all_shards_choose(ops, FLASHINFER)):
        assert takes_flashinfer(ops, 2, params)


def all_shards_choose(ops, name):
    return pb.Allocate(kernel_choices=dict.fromkeys(ops.kernel_choices, name))


def test_flashinfer_decodes_in_graphs_and_agrees_with_transformers(
    flashinfer, timed, gpu, tmp_path, monkeypatch
):
    folder = models.llama(tmp_path, num_hidden_layers=2, head_dim=64)
    model, captured, call = loader.load(folder, "bfloat16"), set(), FlashInferAttention.__call__
    offer_libraries(model, 0)

    def spy(self, qkv, *args):
        captured.add((len(qkv), torch.cuda.is_current_stream_capturing()))
        return call(self, qkv, *args)

    monkeypatch.setattr(FlashInferAttention, "__call__", spy)
    three_prompts.check(model, folder, 0.05)
    assert captured == {(rows, capturing) for rows in (2, 4) for capturing in (False, True)}
    choices = model.decoder.ops.kernel_choices
    assert choices["attention of 6/2 heads of 64 in bfloat16, 1 rows"] == OURS
    assert choices["attention of 6/2 heads of 64 in bfloat16, 4 rows"] == FLASHINFER


def test_each_cache_group_has_its_own_block_tables(flashinfer):
    attention = AttentionTrial(LAYER, CACHE, GPU)
    qkv, batch = attention._step(3, 40)
    batch = replace(batch, block_tables=torch.stack([(t := batch.block_tables), t.flip(0)], 1))
    library, cache = FlashInferAttention(GPU), attention._caches[0]
    for group in batch.of_group(0), batch.of_group(1):
        expected = attention._reference.attend(qkv.float(), LAYER, cache, group)
        assert trial.row_error(library(qkv, LAYER, cache, group), expected) < 0.016


def test_the_attention_is_timed_once_for_a_version_and_rank_0_decides(
    flashinfer, timed, monkeypatch
):
    first = tuned()
    assert timed
    timed.clear()
    ops = tuned()
    assert not timed and ops.kernel_choices == first.kernel_choices
    assert [takes_flashinfer(ops, rows) for rows in (1, 2, 999)] == [False, True, True]
    assert not takes_flashinfer(ops, 2, tiles=torch.zeros(1, 2))  # a step with a prompt
    monkeypatch.setattr(flashinfer, "__version__", "another")
    tuned()
    assert timed

    monkeypatch.setitem(sys.modules, "flashinfer", None)
    without = tuned()
    with _kernels_of_replica(ops, pb.Allocate(kernel_choices=without.kernel_choices)):
        assert not takes_flashinfer(ops, 2)
    with _kernels_of_replica(without, all_shards_choose(without, FLASHINFER)):
        assert not takes_flashinfer(without, 2)


@pytest.mark.parametrize(
    ("changes", "format", "reason"),
    [
        ({"window": 32}, CACHE, "a sliding window"),
        ({"cap": 50}, CACHE, "a soft cap"),
        ({"slopes": torch.ones(4)}, CACHE, "ALiBi"),
        ({"heads": Heads(4, 2, 24, 2)}, CACHE, "heads of size 24"),
        ({"heads": Heads(48, 1, 64, 48)}, CACHE, "over 32 query heads"),
        ({"heads": Heads(3, 2, 64, 2, 1)}, CACHE, "a KV head whose queries are on two shards"),
        ({}, KvFormat("int8"), "a KV cache in int8"),
        ({}, KvFormat("fp8_e4m3fn"), "a KV cache in fp8_e4m3fn"),
    ],
)
def test_a_layer_that_flashinfer_cannot_run_keeps_ours(flashinfer, caplog, changes, format, reason):
    ops = tuned(params := replace(LAYER, **changes), format)
    assert f"it cannot take {reason}" in caplog.text
    with _kernels_of_replica(ops, all_shards_choose(ops, FLASHINFER)):
        assert not takes_flashinfer(ops, 2, params, format)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "FlashInfer is not installed"),
        ("old card", "it cannot take compute capability 8.0"),
        ("crashing", "it failed (RuntimeError: no nvcc)"),
        ("wrong", "it failed (ArithmeticError: its result for 1 rows is off by 0.1"),
    ],
)
def test_a_flashinfer_that_does_not_work_is_skipped(
    flashinfer, timed, monkeypatch, caplog, fault, message
):
    honest = flashinfer.decode.xqa_batch_decode_with_kv_cache

    def faulty(*args, **options):
        if fault == "crashing":
            raise RuntimeError("no nvcc")
        return honest(*args, **options) * 1.125

    monkeypatch.setattr(flashinfer.decode, "xqa_batch_decode_with_kv_cache", faulty)
    if fault == "missing":
        monkeypatch.setitem(sys.modules, "flashinfer", None)
    if fault == "old card":
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    ops = tuned()
    assert message in caplog.text and set(ops.kernel_choices.values()) == {OURS}
    with _kernels_of_replica(ops, all_shards_choose(ops, FLASHINFER)):
        assert not takes_flashinfer(ops, 2)
