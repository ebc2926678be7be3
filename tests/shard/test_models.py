"""The decoder against transformers, on small random models and the real quantizers' files."""

import random

import pytest
import torch

from support import models, oracle
from support.shards import INSTRUCTION_SETS, TOLERANCE, Shards

PROMPT = random.Random(0).choices(range(400), k=300)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "llama": models.llama,
    "llama, tied, bfloat16, in several files": lambda f: models.llama(
        f, torch.bfloat16, "300KB", tie_word_embeddings=True
    ),
    "llama, biases, odd sizes": lambda f: models.llama(
        f,
        torch.float32,
        attention_bias=True,
        mlp_bias=True,
        head_dim=24,
        intermediate_size=203,
        vocab_size=411,
    ),
    "llama 3 rope": lambda f: models.llama(
        f, rope_parameters=LLAMA3 | {"rope_theta": 500.0, "original_max_position_embeddings": 64}
    ),
    "linear rope, one KV head": lambda f: models.llama(
        f,
        num_key_value_heads=1,
        rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4},
    ),
    "gpt2": models.gpt2,
    "gpt2, scaled by layer, untied": lambda f: models.gpt2(
        f,
        scale_attn_by_inverse_layer_idx=True,
        tie_word_embeddings=False,
        activation_function="gelu",
    ),
}


@pytest.fixture(scope="module", params=VARIANTS)
def folder(request, tmp_path_factory):
    return VARIANTS[request.param](tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("kernels", TOLERANCE)
def test_prefill_and_decode(folder, kernels, count):
    result = Shards(folder, kernels, count).generate(PROMPT, 12)
    oracle.check(oracle.cached(folder), PROMPT, result, 0.003)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("kernels", TOLERANCE)
@pytest.mark.parametrize(("quantize", "tolerance"), [("int8", 0.03), ("int4", 0.25)])
@pytest.mark.quick(count=[3])
def test_quantized_while_loading(folder, kernels, count, quantize, tolerance):
    result = Shards(folder, kernels, count, quantize=quantize).generate(PROMPT, 30)
    oracle.check(oracle.cached(folder), PROMPT, result, tolerance)


@pytest.mark.parametrize(
    ("kernels", "count"),
    [
        pytest.param(
            kernels, n, marks=pytest.mark.full if (kernels, n % 2) == ("reference", 0) else []
        )
        for kernels in TOLERANCE
        for n in (1, 2, 3, 4)
    ],
)
@pytest.mark.parametrize("name", ["base", *models.QUANTIZED])
@pytest.mark.quick(count=[1, 3])
def test_reference_checkpoints(name, kernels, count):
    folder, cases = models.reference_checkpoint(name)
    oracle.check_cases(cases, Shards(folder, kernels, count).generate, TOLERANCE[kernels])


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_chunks_and_threads_change_no_bit(tiny, monkeypatch, isa, quantize):
    monkeypatch.setenv("SHARDLINE_CPU_ISA", isa)
    one, three = (Shards(tiny, quantize=quantize, threads=threads) for threads in (1, 3))
    assert one.models[0].decoder.ops.name == f"cpu/{isa}"
    result = one.generate(PROMPT, 5)
    oracle.check(oracle.cached(tiny), PROMPT, result, 0.25 if quantize else 0.003)
    assert three.generate(PROMPT, 5, chunk=1) == three.generate(PROMPT, 5, chunk=37) == result
