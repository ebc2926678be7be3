"""Every family and format on the `cuda` back end, against transformers."""

import random

import pytest

from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.runner import device
from shardline_shard.runner.load import load
from support import families, oracle, quantizers
from support.direct import Direct

PROMPT = random.Random(0).choices(range(400), k=families.WINDOW + 6)
# The interpreter is slow, so the others need --full.
QUICK = [("gemma2", None), ("refact", None), ("lfm2", None), ("gpt_oss", "mxfp4")]
QUICK += [(name, None) for name in ("qwen3_5_moe", "nemotron_h", "gemma4", "deepseek_v3")]
CASES = [(name, None) for name in families.NAMES] + [
    ("gpt_oss", "mxfp4"),
    ("minimax_m2", "fp8"),
    ("mixtral", "gptq"),
    ("starcoder", "awq"),
    ("qwen3_moe", "modelopt"),
    ("mixtral", "mixed-precision"),
]


@pytest.mark.parametrize(
    ("name", "method"),
    [pytest.param(*case, marks=[] if case in QUICK else pytest.mark.full) for case in CASES],
)
def test_prefill_and_decode(tmp_path, dtype, name, method, request):
    folder = tmp_path / "float"
    folder.mkdir()
    truth = families.write(name, folder)
    if method:
        folder = quantizers.quantize(method, folder, tmp_path / "quantized")
        truth = oracle.load(tmp_path / "float")
    model = load(folder, dtype, kernels="cuda")
    driver = Direct(model, 32)
    runner = device.runner(model, driver.config, TensorParallelGroup())
    count = 4 if request.config.getoption("--full") else 2
    oracle.check(truth, PROMPT, driver.generate(runner.step, PROMPT, count), 0.05)
