"""Files that llmcompressor and ModelOpt write, against the weights that their libraries unpack."""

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
LLMCOMPRESSOR = {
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
# By the `quant_algo` that it must write: ModelOpt's preset, and any quantizers to set to FP8.
MODELOPT = {
    "NVFP4": ["NVFP4_DEFAULT"],
    "W4A16_NVFP4": ["W4A16_NVFP4"],
    "FP8": ["FP8_DEFAULT"],
    "FP8_PER_CHANNEL_PER_TOKEN": ["FP8_PER_CHANNEL_PER_TOKEN"],
    "MIXED_PRECISION": ["NVFP4_DEFAULT", "*attn*weight_quantizer", "*attn*input_quantizer"],
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """$QUANTIZERS_PYTHON may name a Python that has both, which saves the install."""
    root = tmp_path_factory.mktemp("written")
    if not (python := os.environ.get("QUANTIZERS_PYTHON")):
        subprocess.run([sys.executable, "-m", "venv", root / "venv"], check=True)
        python = root / "venv/bin/python"
        install = [python, "-m", "pip", "install", "-q", "torch==2.13.0"]
        for more in ([], ["llmcompressor==0.15.0", "nvidia-modelopt==0.49.0"]):
            subprocess.run([*install, *more], check=True)
    source = models.llama(root / "float", torch.bfloat16, hidden_size=256, num_attention_heads=8)
    switches = ["HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "TORCHDYNAMO_DISABLE"]
    for writer, recipes in [("llmcompressor", LLMCOMPRESSOR), ("modelopt", MODELOPT)]:
        script = Path(__file__).parents[1] / f"support/{writer}_files.py"
        subprocess.run(
            [python, "-P", script, source, json.dumps(recipes)],
            check=True,
            cwd=root,
            env=os.environ | dict.fromkeys(switches, "1"),
        )
    return root


@pytest.mark.parametrize("recipe", [*LLMCOMPRESSOR, *MODELOPT])
def test_their_files_give_their_weights(written, recipe):
    config, _, checkpoint = open_checkpoint(written / recipe)
    key = "quant_algo" if recipe in MODELOPT else "format"
    assert config.values["quantization_config"][key] == recipe
    assert checkpoint.is_quantized("layers.0.mlp.up_proj")
    weights = load_file(written / f"{recipe}.safetensors")
    for name, theirs in weights.items():
        module = name.removeprefix("model.").removesuffix(".weight")
        if checkpoint.is_quantized(module):
            whole = Slice(module, tuple(theirs.shape), *map(range, theirs.shape))
            weights[name] = checkpoint.matrix(whole).dequantize()
            # llmcompressor's library rounds each weight to bfloat16.
            rounding = 0 if recipe in MODELOPT else 2**-8
            torch.testing.assert_close(weights[name], theirs, atol=0, rtol=rounding)

    truth, prompt = oracle.load(written / "float"), list(range(2, 152))
    truth.load_state_dict(weights)
    for kernels, count in [("reference", 3), ("cpu", 1), ("cpu", 2)]:
        result = Shards(written / recipe, kernels, count).generate(prompt, 10)
        oracle.check(truth, prompt, result, TOLERANCE[kernels])
