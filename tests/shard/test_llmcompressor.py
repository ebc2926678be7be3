"""Files that llmcompressor writes, against the weights that its own library reads from them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from shardline_shard.models.loader import open_checkpoint
from shardline_shard.weights.checkpoint import Slice
from support import models, oracle
from support.shards import TOLERANCE, Shards

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]
# By the `format` that it must write: the targets of each of llmcompressor's preset schemes.
RECIPES = {
    "nvfp4-pack-quantized": {"NVFP4": ["Linear"], "NVFP4A16": ["Embedding"]},
    "mxfp4-pack-quantized": {"MXFP4": ["Linear"]},
    "int-quantized": {"W8A8": ["Linear"]},
    "mixed-precision": {
        "NVFP4": ["re:.*(gate|up)_proj"],
        "W8A8": ["re:.*down_proj"],
        "FP8_DYNAMIC": ["re:.*[qkv]_proj"],
        "W4A16": ["lm_head"],
    },
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """$LLMCOMPRESSOR_PYTHON may name a Python that has llmcompressor, which saves the install."""
    root = tmp_path_factory.mktemp("llmcompressor")
    if not (python := os.environ.get("LLMCOMPRESSOR_PYTHON")):
        subprocess.run([sys.executable, "-m", "venv", root / "venv"], check=True)
        python = root / "venv/bin/python"
        for more in ([], ["llmcompressor==0.15.0"]):
            subprocess.run(
                [python, "-m", "pip", "install", "-q", "torch==2.13.0", *more], check=True
            )
    source = models.llama(root / "float", torch.bfloat16, hidden_size=256, num_attention_heads=8)
    script = Path(__file__).parents[1] / "support/llmcompressor_files.py"
    switches = ["HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "TORCHDYNAMO_DISABLE"]
    subprocess.run(
        [python, "-P", script, source, json.dumps(RECIPES)],
        check=True,
        cwd=root,
        env=os.environ | dict.fromkeys(switches, "1"),
    )
    return root


@pytest.mark.parametrize("layout", RECIPES)
def test_its_files_give_its_weights(written, layout):
    config, _, checkpoint = open_checkpoint(written / layout)
    assert config.values["quantization_config"]["format"] == layout
    weights = load_file(written / f"{layout}.safetensors")
    for name, theirs in weights.items():
        module = name.removeprefix("model.").removesuffix(".weight")
        if checkpoint.is_quantized(module):
            whole = Slice(module, tuple(theirs.shape), *map(range, theirs.shape))
            weights[name] = checkpoint.matrix(whole).dequantize()
            # The library rounds each weight to bfloat16.
            torch.testing.assert_close(weights[name], theirs, atol=0, rtol=2**-8)
    assert checkpoint.is_quantized("lm_head")

    truth, prompt = oracle.load(written / "float"), list(range(2, 152))
    truth.load_state_dict(weights)
    for kernels, count in [("reference", 3), ("cpu", 1), ("cpu", 2)]:
        result = Shards(written / layout, kernels, count).generate(prompt, 10)
        oracle.check(truth, prompt, result, TOLERANCE[kernels])
