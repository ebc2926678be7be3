"""GGUF weights, against the gguf package and transformers."""

import random

import gguf
import pytest
import torch

from shardline_shard.common.errors import LoadError
from shardline_shard.models.loader import load
from shardline_shard.ops.cpu import CpuOps
from shardline_shard.weights.gguf.blocks import BLOCK_TYPES
from support import families, gguf_files, models, oracle
from support.cases import gguf_blocks
from support.shards import Shards

PROMPT = random.Random(0).choices(range(400), k=100)
NAMES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K".split()  # noqa: SIM905


def check(path, hf_model, kernels="reference", count=2, tolerance=0.003):
    oracle.check(hf_model, PROMPT, Shards(path, kernels, count).generate(PROMPT, 30), tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_every_type_unpacks_exactly_and_runs_packed(name):
    kind, data = gguf_files.TYPES[name], gguf_blocks(name, 24, 768)
    expected = torch.from_numpy(gguf.dequantize(data, kind))
    ops = CpuOps(1)
    for columns in (range(768), range(300, 700)):
        weight = BLOCK_TYPES[kind].weight(torch.from_numpy(data), columns)
        assert torch.equal(weight.dequantize(), expected[:, columns])
        x, matrix = torch.eye(len(columns)), ops.matrix([weight])
        actual = ops.record(lambda x, matrix=matrix: ops.linear(x, matrix), x)(len(x))
        assert (actual.T - expected[:, columns]).norm() < 1e-3 * expected[:, columns].norm()


@pytest.mark.parametrize(
    ("name", "architecture", "changes"),
    [
        ("mistral", "llama", {"sliding_window": None, "tie_word_embeddings": True}),
        ("mixtral", "llama", {}),
        ("refact", "refact", {}),
        ("minimax_m2", "minimax-m2", {}),
        ("qwen2", "qwen2", {"use_sliding_window": False}),
        ("qwen3", "qwen3", {"rope_parameters": None}),
        ("qwen3_moe", "qwen3moe", {"mlp_only_layers": [], "norm_topk_prob": True}),
    ],
)
def test_architectures(tmp_path, name, architecture, changes):
    hf_model = families.write(name, tmp_path, **changes)
    check(gguf_files.write(tmp_path, tmp_path / "a.gguf", architecture), hf_model)
    path = gguf_files.write(tmp_path, tmp_path / "b.gguf", architecture, "Q8_0", split=7)
    assert "-00001-of-" in path.name
    check(path, hf_model, "cpu", tolerance=0.05)


def test_phi3_with_longrope_and_a_window(tmp_path):
    hf_model = families.write("phi3", tmp_path)
    rope = hf_model.config.rope_parameters
    keys = {
        "rope.dimension_count": 12,
        "rope.scaling.original_context_length": 16,
        "rope.scaling.attn_factor": (1 + 7 / 4) ** 0.5,
    }
    extra = {
        f"rope_factors_{n}.weight": torch.tensor(rope[f"{n}_factor"]) for n in ("long", "short")
    }
    check(gguf_files.write(tmp_path, tmp_path / "a.gguf", "phi3", "F32", keys, extra), hf_model)


def test_yarn(tmp_path):
    hf_model = families.write("qwen3", tmp_path)
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 32}
    keys = {f"rope.scaling.{key}": value for key, value in keys.items()}
    check(gguf_files.write(tmp_path, tmp_path / "a.gguf", "qwen3", keys=keys), hf_model)


def test_llama_3_divisors_permuted_biases_and_bfloat16(tmp_path):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"rope_theta": 500.0, "original_max_position_embeddings": 64}
    hf_model = oracle.load(
        models.llama(tmp_path, torch.bfloat16, attention_bias=True, rope_parameters=rope)
    )
    plain = 500 ** -(torch.arange(16) / 16)
    extra = {"rope_freqs.weight": plain / hf_model.model.rotary_emb.inv_freq}
    path = gguf_files.write(tmp_path, tmp_path / "a.gguf", "llama", "BF16", extra=extra)
    check(path, hf_model, "cpu")
    assert load(path, quantize="int4").quantization == "int4"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"architecture": "minicpm"}, "architecture 'minicpm'"),
        ({"keys": {"attention.clamp_kqv": 8.0}}, "llama.attention.clamp_kqv"),
        ({"keys": {"feed_forward_length": 64}}, r"ffn_gate.weight has shape \[320, 192\]"),
        ({"keys": {"block_count": 3}}, "no tensor blk.2"),
        ({"extra": {"blk.0.attn_sinks.weight": torch.ones(6)}}, "blk.0.attn_sinks"),
        ({"kind": "NVFP4"}, "type NVFP4"),
    ],
)
def test_refused_by_name(tiny, tmp_path, options, named):
    path = gguf_files.write(tiny, tmp_path / "a.gguf", **{"architecture": "llama"} | options)
    with pytest.raises(LoadError, match=named):
        load(path)


def test_damaged_and_missing_files_are_named(tiny, tmp_path):
    first = gguf_files.write(tiny, tmp_path / "a.gguf", "llama", split=8)
    second = sorted(tmp_path.iterdir())[1]
    with pytest.raises(LoadError, match="give the first"):
        load(second)
    whole = second.read_bytes()
    for length in (0, 3, 30, 200, len(whole) - 100):
        second.write_bytes(whole[:length])
        with pytest.raises(LoadError, match=f"{second.name} is cut off"):
            load(first)
    second.unlink()
    with pytest.raises(LoadError, match=second.name):
        load(first)
