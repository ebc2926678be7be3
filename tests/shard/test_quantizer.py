"""The quantizer, in this process."""

import itertools
import json
import re
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardline_shard.common.errors import LoadError
from shardline_shard.quantizer import export, job
from shardline_shard.quantizer.job import Job
from shardline_shard.quantizer.solver import Grid, Moments, solve
from shardline_shard.weights.bits import pack
from shardline_shard.weights.checkpoint import Slice
from shardline_shard.weights.config import Config
from shardline_shard.weights.folder import Folder
from shardline_shard.weights.types import QuantizedWeight
from support import families, models, oracle, quantizers
from support.shards import Shards

PROMPT = list(range(2, 152))
DEFAULT = Grid(4, 32, False)


def quantize(source, target, grid=DEFAULT, shape=(8, 128), **options):
    target.mkdir()
    passages = torch.randint(400, shape, generator=torch.Generator().manual_seed(0)).tolist()
    Job(source, grid, torch.device("cpu")).run(passages, target, **options)
    return target


def distance(folder, truth, **options):
    scores = Shards(folder, "reference", **options).generate(PROMPT, 1)[0]
    return oracle.distance(scores, oracle.logprobs(truth, PROMPT))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name,
            marks=[]
            if name in ("phi3", "santacoder", "lfm2", "gemma4", "qwen3_next", "deepseek_v3")
            else pytest.mark.full,
        )
        for name in families.NAMES
        if name not in ("gpt_oss", "granitemoehybrid", "gemma4_moe", "starcoder, multi-head")
    ]
    + ["starcoder, multi-head"],
)
def test_every_family(tmp_path, name):
    """At 8 bits, a row out of place or a wrong correction stands out."""
    (source := tmp_path / "float").mkdir()
    truth = families.write(name, source)
    folder = quantize(source, tmp_path / "gptq", Grid(8, 64, False))
    left = [k for k in load_file(folder / "model.safetensors") if k.endswith(".weight")]
    left = [k for k in left if re.search(r"(layers|h)\.\d", k) and not re.search("vis|norm", k)]
    matrices = [k for k in left if any(word in k for word in ("proj", "attn.q.", "c_", "w1"))]
    skipped = json.loads((folder / "quantize_config.json").read_text()).get("dynamic", {})
    assert all(re.search(r"in_proj_[ab]+\.|kv_b_proj", key) for key in matrices)
    assert all(
        f"-:{re.escape(key.removesuffix('.weight'))}$" in skipped
        for key in matrices
        if "blocks" not in key
    )
    assert 0 < distance(folder, truth) < 0.02


def test_experts_that_no_token_chose_are_rounded(tmp_path):
    truth = families.write("mixtral", tmp_path / "float")
    folder = quantize(tmp_path / "float", tmp_path / "gptq", Grid(8, 32, False), shape=(1, 1))
    keys = load_file(folder / "model.safetensors")
    assert sum("mlp.experts" in key and key.endswith("qweight") for key in keys) == 2 * 5 * 3
    assert distance(folder, truth) < 0.02


@pytest.mark.full
def test_more_bits_are_closer(tmp_path, tiny):
    grids = [Grid(2, 16, False), Grid(3, 128, True), Grid(4, 32, False), Grid(8, -1, True)]
    found = [
        distance(quantize(tiny, tmp_path / str(grid.bits), grid), oracle.cached(tiny))
        for grid in grids
    ]
    assert all(more < 0.7 * fewer for fewer, more in itertools.pairwise(found)), found


def test_many_files_hold_what_one_does(tmp_path, tiny):
    one = load_file(quantize(tiny, tmp_path / "one") / "model.safetensors")
    folder = quantize(tiny, tmp_path / "many", file_bytes=200_000)
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert places.keys() == one.keys() and len(set(places.values())) > 2
    assert all(torch.equal(load_file(folder / name)[key], one[key]) for key, name in places.items())


def test_the_solver_uses_correlations_and_makes_up_for_earlier_errors():
    torch.manual_seed(0)
    weight, mix = torch.randn(64, 96), torch.randn(96, 96) * torch.logspace(0, -2, 96)[:, None]
    x, fresh = torch.randn(2, 4096, 96) @ mix

    def error(tokens, gain=1.0):
        moments = Moments(weight)
        moments.add(gain * x[:tokens], x[:tokens])
        found = solve(moments, DEFAULT).dequantize()
        return (gain * fresh @ found.T - fresh @ weight.T).square().mean().sqrt()

    assert error(4096) < 0.6 * error(0)
    assert error(4096, gain=0.7) < 0.3 * error(0, gain=0.7)


def test_a_hessian_that_cannot_be_factored_gets_more_damping():
    moments = Moments(weight := torch.linspace(-1, 1, 256).view(8, 32))
    moments.tokens, moments.hessian = 10**6, torch.ones(32, 32) - 0.1 * torch.eye(32)
    assert (solve(moments, DEFAULT).dequantize() - weight).abs().max() < 0.3


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_packing(bits):
    values = torch.randint(2**bits, (5, 96), dtype=torch.uint8)
    assert torch.equal(pack(values, bits), quantizers.stream(values, bits))


@pytest.mark.parametrize(
    ("symmetric", "layout", "zeros", "word"),
    [
        (False, "gptq_v2", [1, 2, 3, 4, 5, 6, 15, 7], 0x7F654321),
        (True, "gptq", [8] * 8, 0x77777777),
    ],
)
def test_the_format_stays_as_it_was_first_written(tmp_path, symmetric, layout, zeros, word):
    """People keep these checkpoints. Whatever else is written one day, this must still open."""
    tensors = {
        "qweight": torch.tensor([[0x76543210] * 8, [0x0FEDCBA9] * 8] * 2, dtype=torch.int32),
        "qzeros": torch.tensor([[word]] * 2, dtype=torch.int32),
        "scales": torch.tensor([[0.5] * 8, [2.0] * 8], dtype=torch.float16),
        "g_idx": torch.tensor([0] * 16 + [1] * 16, dtype=torch.int32),
    }
    settings = {
        "quant_method": "gptq", "checkpoint_format": layout, "bits": 4, "group_size": 16,
        "sym": symmetric, "desc_act": False, "lm_head": False,
        "meta": {"quantizer": ["shardline:0.1.0"]},
    }  # fmt: skip
    codes = torch.tensor([[*range(8), *range(9, 16), 0] * 2] * 8, dtype=torch.uint8)
    zeros, scales = torch.tensor(zeros)[:, None], torch.tensor([0.5, 2])

    save_file({f"m.{name}": x for name, x in tensors.items()}, tmp_path / "model.safetensors")
    folder = Folder(tmp_path, Config({"quantization_config": settings}, ""), [])
    read = folder.matrix(Slice("m", (8, 32), range(8), range(32)))
    assert torch.equal(read.dequantize(), (codes - zeros) * scales.repeat_interleave(16))

    grid, groups = Grid(4, 16, symmetric), torch.arange(32) // 16
    weight = QuantizedWeight(codes, scales.expand(8, 2), zeros.byte().expand(8, 2), groups, 4)
    torch.testing.assert_close(export.packed(weight, grid), tensors, rtol=0, atol=0)
    export.write_settings(tmp_path, Config({}, ""), grid, tmp_path, [])
    written = json.loads((tmp_path / "quantize_config.json").read_text())
    assert json.loads((tmp_path / "config.json").read_text()) == {"quantization_config": written}
    assert written["meta"]["quantizer"][0].startswith("shardline:")
    assert written | {"meta": settings["meta"]} == settings


def _infinite(folder):
    models.llama(folder)
    families.rewrite(folder, lambda name, x: {name: x / ("1.mlp.up_proj" not in name)})


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda folder: families.write("gpt_oss", folder), "experts in one tensor"),
        (models.gpt2, r"c_attn has shape \[300, 100\].*multiples of 8"),
        (lambda folder: models.llama(folder, vocab_size=300), "gives id 399"),
        (_infinite, r"layers\.1\.mlp.*not finite"),
        (
            lambda folder: quantize(models.llama(folder.with_name("first")), folder, shape=(1, 8)),
            "already holds gptq",
        ),
    ],
)
def test_refusals(tmp_path, write, message):
    write(tmp_path / "source")
    with pytest.raises(LoadError, match=message):
        quantize(tmp_path / "source", tmp_path / "gptq")


def test_too_little_memory_or_disk_is_found_first(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(job.shutil, "disk_usage", lambda _: SimpleNamespace(free=500_000))
    with pytest.raises(LoadError, match="disk of --output"):
        quantize(tiny, tmp_path / "a")
    monkeypatch.setattr(job.machine, "free_memory", lambda: 10**7)
    with pytest.raises(LoadError, match="lower --tokens"):
        quantize(tiny, tmp_path / "b")
