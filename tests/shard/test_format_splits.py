"""Whole models in the formats that also quantize the embedding and the head, under a split."""

import pytest

from shardline_shard.models.loader import open_checkpoint
from shardline_shard.models.loading import has_fp8_weights
from support import families, oracle, quantizers
from support.shards import TOLERANCE, Shards

PROMPT = list(range(2, 102))


@pytest.mark.parametrize(
    ("name", "method", "changes"),
    [
        ("qwen3", "nvfp4", {"tie_word_embeddings": True}),
        ("qwen3_moe", "modelopt", {}),
        ("mixtral", "mixed-precision", {}),
        ("phi3", "w8a8", {}),
    ],
)
def test_against_the_dequantized_model(tmp_path, name, method, changes):
    families.write(name, tmp_path / "float", **changes)
    folder = quantizers.quantize(method, tmp_path / "float", tmp_path / "quantized")
    truth = oracle.load(tmp_path / "float")
    for kernels, count in [("reference", 3), ("cpu", 1), ("cpu", 3)]:
        result = Shards(folder, kernels, count).generate(PROMPT, 10)
        oracle.check(truth, PROMPT, result, TOLERANCE[kernels])
    # NVFP4's scales are FP8, which must not pass for FP8 weights.
    assert has_fp8_weights(open_checkpoint(folder)[2]) == (method == "modelopt")
