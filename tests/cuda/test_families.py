"""Every family and format on the `cuda` back end, against transformers."""

import random

import pytest
import torch

from shardline_proto import shard_pb2 as pb
from shardline_shard import device
from shardline_shard.load import load
from shardline_shard.ops.cuda import self_check
from shardline_shard.parallel.group import Group
from shardline_shard.sampling import GREEDY
from support import families, oracle, quantizers

PROMPT = random.Random(0).choices(range(400), k=families.WINDOW + 6)
# Between them, these take every path. The interpreter is slow, so the others need --full.
QUICK = [("gemma2", None), ("refact", None), ("gpt_oss", "mxfp4"), ("minimax_m2", "fp8")]
CASES = (
    [(name, None) for name in families.NAMES]
    + QUICK[2:]
    + [("mixtral", "gptq"), ("starcoder", "awq")]
)


@pytest.mark.parametrize(
    ("name", "method"),
    [pytest.param(*case, marks=[] if case in QUICK else pytest.mark.full) for case in CASES],
)
def test_prefill_and_decode(tmp_path, dtype, monkeypatch, request, name, method):
    folder, size = tmp_path / "float", len(PROMPT)
    folder.mkdir()
    truth = families.write(name, folder)
    if method:
        folder = quantizers.quantize(method, folder, tmp_path / "quantized")
        truth = oracle.load(tmp_path / "float")
    if not (torch.cuda.is_available() or request.config.getoption("--full", False)):
        monkeypatch.setattr(self_check, "self_check", lambda *_, **__: None)
    model = load(folder, dtype, kernels="cuda")
    tables = len(model.layout.windows)
    sizes = pb.Allocate(
        blocks=2 * tables, seats=1, max_sequence_tokens=32, max_step_tokens=32, vocab_size=400
    )
    runner = device.runner(model, sizes, Group())
    first = pb.Step(
        admissions=[pb.Admission(tokens=PROMPT, prompt_length=size, sampling=GREEDY)],
        blocks=[n for block in range(2 * tables) for n in (block // 2, block % 2, block)],
        chunks=[0, 0, size, size],
    )
    results = [
        runner.submit(s)()
        for s in (first, *(pb.Step(chunks=[0, size + i, 1, 1]) for i in range(3)))
    ]
    tokens = [token for result in results for token in result.tokens]
    logprobs = [logprob for result in results for logprob in result.logprobs]
    result = logprobs[: size - 1], tokens[size - 1 :], logprobs[size - 1 :]
    oracle.check(truth, PROMPT, result, 0.05)
