"""Files that llama.cpp's own converter wrote, against transformers."""

import random

import pytest
import torch

from shardline_shard.layers.context import Linear
from shardline_shard.models.loader import check_config, load
from support import families, llama_cpp, models, oracle
from support.server import Server
from support.shards import TOLERANCE, Shards

pytestmark = pytest.mark.skipif(not llama_cpp.SOURCE.exists(), reason="needs llama.cpp's source")

PROMPT = random.Random(0).choices(range(400), k=70)
# What GGUF has no key for must be as in the published models.
CHANGES = {
    "gemma3": {"query_pre_attn_scalar": 32, "sliding_window_pattern": 6, "num_hidden_layers": 6},
    "smollm3": {"use_sliding_window": False},
    "nemotron_h": {"hybrid_override_pattern": "ME*ME"},
    **{
        name: {} for name in ("gpt_oss", "lfm2", "lfm2_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next")
    },
    **{name: {} for name in ("granitemoehybrid", "gemma4", "gemma4_moe", "gemma4_unified")},
    **{name: {} for name in ("deepseek_v3", "glm4_moe_lite", "glm4_moe", "ministral3", "granite")},
}
QUANTIZED = ["qwen3_5", "gemma4", "deepseek_v3"]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    for name, changes in CHANGES.items():
        (root / name).mkdir()
        families.write(name, root / name, **changes)
    # The converter knows only the published spelling.
    kinds = ["mamba", "attention", "mamba"]
    models.edit_json(root / "granitemoehybrid/config.json", layer_types=kinds)
    jobs = [(root / name, "F32") for name in CHANGES] + [(root / n, "Q8_0") for n in QUANTIZED]
    llama_cpp.convert(jobs)
    return root


@pytest.mark.parametrize("name", CHANGES)
def test_a_float_file_agrees_with_transformers(converted, name):
    path, truth = converted / f"{name}-F32.gguf", oracle.load(converted / name)
    check_config(path)
    for kernels in TOLERANCE:
        oracle.check(truth, PROMPT, Shards(path, kernels, 2).generate(PROMPT, 8, 48), 0.003)

    # Without RoPE, a wrong order of queries and keys would show only under an adapter.
    def matrices(source):
        linears = load(source, "float32", kernels="reference").decoder.find(Linear)
        return torch.cat([part.flatten() for linear in linears for part in linear.weight.parts])

    assert torch.equal(matrices(path), matrices(converted / name))


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_file_under_a_split(converted, name):
    result = Shards(converted / f"{name}-Q8_0.gguf", "cpu", 2).generate(PROMPT, 8)
    oracle.check(oracle.load(converted / name), PROMPT, result, TOLERANCE["cpu"])


def test_through_a_server(converted):
    with Server.serve(converted / "qwen3_5-Q8_0.gguf") as server:
        result = oracle.through(server.client)(PROMPT, 20)
    oracle.check(oracle.load(converted / "qwen3_5"), PROMPT, result, TOLERANCE["cpu"])
