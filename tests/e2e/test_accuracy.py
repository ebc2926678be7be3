"""Compares served models with transformers in float32."""

import gguf
import numpy as np
import pytest
import torch
import transformers

from support import models, oracle, texts
from support.server import Server
from support.shards import TOLERANCE

FLAGS = {"reference": ["--kernels=reference", "--dtype=float32"], "cpu": []}


def cases(always, everything):
    """Returns all cases as parameters; those for which `always` is false need --full."""
    return [
        pytest.param(*case, marks=[] if always(*case) else pytest.mark.full) for case in everything
    ]


def prompt_of(server, topic="assignment"):
    ids = [token.id for token in server.client.tokenize(models.english(topic)).tokens][:700]
    assert len(ids) == 700
    return ids


@pytest.mark.parametrize(
    ("name", "kernels", "shards"),
    cases(
        lambda *case: (
            case
            in {
                (models.GPT2, "cpu", 1),
                (models.SMOL_135M, "cpu", 2),
            }
        ),
        [
            (name, kernels, shards)
            for name in (models.GPT2, models.SMOL_135M, models.SMOL_360M)
            for kernels in FLAGS
            for shards in ([1] if name == models.SMOL_360M else [1, 2, 3, 4])
        ]
        + [(models.SMOL_3B, "cpu", 1)],
    ),
)
def test_real_models_agree_with_transformers(name, kernels, shards):
    with Server.serve(name, *FLAGS[kernels], f"--num-shard={shards}") as server:
        prompt = prompt_of(server)
        result = oracle.through(server.client)(prompt, 24)
    oracle.check(oracle.cached(models.hub(name)), prompt, result, TOLERANCE[kernels])


@pytest.mark.full
def test_int4_is_a_fifth_closer_to_the_float_model_than_q4_0():
    folder = models.hub(models.SMOL_360M)
    prompts = texts.prompts(transformers.AutoTokenizer.from_pretrained(folder))
    with Server.serve(models.SMOL_360M, "--quantize=int4") as server:
        scores = {kind: oracle.through(server.client)(p, 1)[0] for kind, p in prompts.items()}
    model = oracle.load(folder)
    truths = {kind: oracle.logprobs(model, prompt) for kind, prompt in prompts.items()}
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            # llama.cpp keeps this model's tied embedding at 8 bits.
            kind = gguf.GGMLQuantizationType["Q8_0" if "embed" in name else "Q4_0"]
            weight.data = torch.tensor(
                gguf.dequantize(gguf.quantize(weight.data.numpy(), kind), kind)
            )
    for kind, prompt in prompts.items():
        ours, theirs, truth = scores[kind], oracle.logprobs(model, prompt), truths[kind]
        int4, q4_0 = oracle.distance(ours, truth), oracle.distance(theirs, truth)
        print(f"mean error on {kind}: int4 {int4:.3f}, Q4_0 {q4_0:.3f}")
        assert int4 <= 0.8 * q4_0
        # Four bits give a real model heavy-tailed errors, so its worst token is compared too.
        assert abs(np.subtract(ours, truth)).max() < 2 * abs(np.subtract(theirs, truth)).max()


@pytest.mark.parametrize(
    ("name", "kernels", "shards"),
    cases(
        lambda name, kernels, shards: (
            (kernels, shards) == ("cpu", 3 if "actorder" in name else 1) and "-g64" not in name
        ),
        [(n, k, s) for n in ["base", *models.QUANTIZED] for k in FLAGS for s in (1, 2, 3, 4)],
    ),
)
def test_reference_checkpoints_give_their_expected_results(name, kernels, shards):
    folder, expected = models.reference_checkpoint(name)
    with Server.serve(folder, *FLAGS[kernels], f"--num-shard={shards}") as server:
        for case in expected:
            assert [t.id for t in server.client.tokenize(case["prompt"]).tokens] == case[
                "prompt_ids"
            ]
        oracle.check_cases(expected, oracle.through(server.client), TOLERANCE[kernels])


@pytest.mark.parametrize(
    ("flags", "info", "tolerance"),
    [
        (
            ["--shard-weights=3,1", "--reduce-dtype=float16"],
            {"num_shard": 2, "collective": "shared memory"},
            0.003,
        ),
        (
            ["--num-shard=3", "--shm-dir=/nonexistent"],
            {"num_shard": 3, "collective": "gloo"},
            0.003,
        ),
        pytest.param(
            ["--num-shard=6", "--dtype=bfloat16"],
            {"num_shard": 6, "dtype": "bfloat16"},
            0.05,
            marks=pytest.mark.full,
        ),
        (
            ["--quantize=int8", "--dtype=bfloat16"],
            {"quantization": "int8", "dtype": "bfloat16"},
            0.05,
        ),
    ],
    ids=str,
)
def test_sharding_and_dtype_flags_take_effect_and_keep_accuracy(tiny, flags, info, tolerance):
    prompt = list(range(2, 302))
    with Server.serve(tiny, *flags) as server:
        assert {name: getattr(server.client.info(), name) for name in info} == info
        result = oracle.through(server.client)(prompt, 20)
    oracle.check(oracle.cached(tiny), prompt, result, tolerance)
