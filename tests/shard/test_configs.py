"""Absurd numbers in a checkpoint's settings, and the context that they give."""

import copy
import json
import random
import struct

import pytest
import torch

from shardline_shard.common.errors import LoadError
from shardline_shard.models.families import read_spec
from shardline_shard.models.loader import load
from shardline_shard.weights.config import Config
from support import families, gguf_files, models, oracle, quantizers
from support.shards import Shards

ABSURD = [-7, 10**9, 2**31, 2**64, 10**400, 1e300, float("inf"), float("nan"), "4", [4], True]


def numeric_paths(value, path=()):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from numeric_paths(inner, (*path, key))
    elif isinstance(value, list) and value:
        yield from numeric_paths(value[0], (*path, 0))
    elif type(value) in (int, float):
        yield path


def with_value(config, path, value):
    changed = inner = copy.deepcopy(config)
    for step in path[:-1]:
        inner = inner[step]
    inner[path[-1]] = value
    return changed


def check_one_line(error, key):
    assert key in str(error) and "\n" not in str(error) and len(str(error)) < 400, error


@pytest.mark.parametrize("name", ["llama", "gpt2", *families.NAMES])
@pytest.mark.quick(
    name=["llama", "gpt2", "qwen3_5_moe", "nemotron_h", "gemma4", "deepseek_v3", "gpt_oss"]
)
def test_every_absurd_number_is_refused_by_its_key_or_leaves_a_model_that_runs(tmp_path, name):
    if name in families.NAMES:
        families.write(name, tmp_path)
    else:
        getattr(models, name)(tmp_path)
    config, refused = json.loads((tmp_path / "config.json").read_text()), set()
    for path in numeric_paths(config):
        key, accepted = [step for step in path if step][-1], []
        for value in [0, *ABSURD]:
            changed = with_value(config, path, value)
            try:
                read_spec(Config(changed, "config.json"))
                accepted.append(changed)
            except LoadError as error:
                check_one_line(error, key)
                refused.add(key)
        # A key for which nothing was refused, not even a string, is one that is never read.
        for changed in accepted if key in refused else ():
            (tmp_path / "config.json").write_text(json.dumps(changed))
            try:
                shards = Shards(tmp_path, threads=1)
            except LoadError as error:
                assert "tensor" in str(error) or "has shape" in str(error)
            else:
                assert torch.tensor(shards.generate([5, 6, 7], 2)[2]).isfinite().all(), changed
    assert "vocab_size" in refused
    # Nemotron's config lists its blocks, and has no count of them.
    assert refused & {"num_hidden_layers", "n_layer"} or name == "nemotron_h"


@pytest.mark.parametrize("kind", ["yarn", "llama3", "linear"])
def test_absurd_rope_settings(tiny, kind):
    keys = {
        "yarn": "original_max_position_embeddings beta_fast beta_slow mscale attention_factor",
        "llama3": "original_max_position_embeddings low_freq_factor high_freq_factor",
        "linear": "partial_rotary_factor rotary_dim",
    }
    config = json.loads((tiny / "config.json").read_text())
    rope = {"rope_type": kind, "factor": 4, "original_max_position_embeddings": 512}
    for key in ["factor", *keys[kind].split()]:
        for value in ABSURD:
            with pytest.raises(LoadError) as refusal:
                read_spec(Config(config | {"rope_scaling": rope | {key: value}}, "config.json"))
            check_one_line(refusal.value, key)


@pytest.mark.parametrize(
    ("method", "key"),
    [("gptq", "bits"), ("gptq", "group_size"), ("awq", "group_size"), ("fp8", "weight_block_size")],
)
def test_absurd_quantization_settings(tmp_path, method, key):
    families.write("mistral", tmp_path / "float", num_hidden_layers=1)
    folder = quantizers.quantize(method, tmp_path / "float", tmp_path / "quantized")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    for value in (2**64, 10**400, 1e300):
        changed = settings | {key: [value, 64] if method == "fp8" else value}
        models.edit_json(folder / "config.json", quantization_config=changed)
        with pytest.raises(LoadError) as refusal:
            load(folder)
        check_one_line(refusal.value, key)


@pytest.mark.parametrize(
    "key",
    [
        "block_count", "context_length", "embedding_length", "feed_forward_length", "expert_count",
        "expert_used_count", "expert_feed_forward_length", "attention.head_count",
        "attention.head_count_kv", "attention.key_length", "attention.sliding_window",
        "attention.layer_norm_rms_epsilon", "rope.dimension_count", "rope.freq_base",
        "rope.scaling.factor", "rope.scaling.original_context_length", "rope.scaling.attn_factor",
        "rope.scaling.yarn_beta_fast",
    ],
)  # fmt: skip
def test_absurd_gguf_metadata(tiny, tmp_path, key):
    for value in (1e30 if key == "rope.freq_base" else 2**32 - 1, float("nan"), -1.0, "many"):
        path = gguf_files.write(tiny, tmp_path / "a.gguf", "llama", keys={key: value})
        with pytest.raises(LoadError) as refusal:
            load(path)
        check_one_line(refusal.value, f"`llama.{key}`")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("tokenizer.ggml.scores", struct.pack("<IIQ", 9, 0, 2**31)),  # an array of bytes
        ("general.name", struct.pack("<IQ", 8, 2**31)),  # a string
        ("general.alignment", struct.pack("<IQ", 10, 2**63)),
        ("split.count", struct.pack("<IQ", 10, 2**40)),
    ],
    ids=["array", "string", "alignment", "parts"],
)
def test_an_absurd_length_in_a_large_gguf_is_not_allocated(tmp_path, key, value):
    with (tmp_path / "a.gguf").open("wb") as file:
        file.write(struct.pack("<4sIQQQ", b"GGUF", 3, 0, 1, len(key)) + key.encode() + value)
        file.truncate(2**32)  # sparse
    with pytest.raises(LoadError) as refusal:
        load(tmp_path / "a.gguf")
    check_one_line(refusal.value, f"`{key}`")


@pytest.mark.parametrize(
    ("stated", "scaling", "context"),
    [
        (32768, {"factor": 4.0, "original_max_position_embeddings": 32768}, 131072),  # Qwen2.5
        (40960, {"factor": 4.0, "original_max_position_embeddings": 32768}, 131072),  # Qwen3
        (131072, {"factor": 32, "original_max_position_embeddings": 4096}, 131072),  # gpt-oss
        (131072, {"original_max_position_embeddings": 4096}, 131072),
        (131072, {"factor": 2.0, "original_max_position_embeddings": 4096}, 131072),
        (32768, {"factor": 2.0}, 65536),
        (32768, {"type": "linear", "factor": 2.0}, 32768),
    ],
)
def test_yarn_grows_the_context(tiny, stated, scaling, context):
    config = json.loads((tiny / "config.json").read_text())
    config |= {"max_position_embeddings": stated, "rope_scaling": {"type": "yarn"} | scaling}
    assert read_spec(Config(config, "config.json")).context_length == context


def test_yarn_added_by_hand_agrees_with_transformers_past_the_original_context(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    theta, prompt = {"rope_theta": 500.0}, random.Random(0).choices(range(400), k=226)
    truth = families.write(
        "qwen3", tmp_path, max_position_embeddings=64, rope_parameters=yarn | theta
    )
    plain = {"rope_type": "default"} | theta
    models.edit_json(tmp_path / "config.json", rope_parameters=plain, rope_scaling=yarn)
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 64}
    keys = {f"rope.scaling.{key}": value for key, value in keys.items()}
    for path in (tmp_path, gguf_files.write(tmp_path, tmp_path / "a.gguf", "qwen3", keys=keys)):
        shards = Shards(path, "reference")
        assert shards.models[0].decoder.spec.context_length == 256
        oracle.check(truth, prompt, shards.generate(prompt, 30), 0.003)
    assert load(tmp_path, rope_factor=2).decoder.spec.context_length == 128
