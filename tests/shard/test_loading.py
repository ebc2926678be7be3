import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardline_shard.common import machine
from shardline_shard.common.errors import LoadError
from shardline_shard.models.loader import load
from shardline_shard.weights.vocabulary import tokenizer_digest
from support import models
from support.shards import Shards


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic'"),
        ({"partial_rotary_factor": 0.1}, "cannot rotate 3"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_attention_heads": "6"}, "num_attention_heads"),
        ({"num_key_value_heads": 4}, "4 KV heads"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \[320, 192\]"),
        ({"num_hidden_layers": 3}, "no tensor layers.2"),
        ({"attention_bias": True}, "q_proj.bias"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(folder, changes, named):
    models.edit_json(folder / "config.json", **changes)
    with pytest.raises(LoadError, match=named):
        load(folder)


def test_a_missing_part_of_a_checkpoint_is_named(tmp_path):
    part = sorted(models.llama(tmp_path, max_shard_size="300KB").glob("*.safetensors"))[1]
    part.unlink()
    with pytest.raises(LoadError, match=part.name):
        load(tmp_path)


def test_weights_that_do_not_fit_are_refused_with_both_sizes(tiny, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 1_000_000)
    with pytest.raises(LoadError, match=r"need 1 MB.*1 MB is free.*--quantize int4"):
        load(tiny)


def test_quantize_must_fit_the_checkpoint(tiny):
    with pytest.raises(LoadError, match="holds float weights"):
        load(tiny, quantize="gptq")


def test_an_instruction_set_that_is_not_there_is_refused(tiny, monkeypatch):
    monkeypatch.setenv("SHARDLINE_CPU_ISA", "mmx")
    with pytest.raises(LoadError, match=r"mmx.*portable"):
        load(tiny)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_in_the_old_spelling(tiny, folder, encoding):
    config = json.loads((folder / "config.json").read_text())
    config["rope_theta"] = int(config.pop("rope_parameters")["rope_theta"])
    text = "\n" + json.dumps(config | {"rope_scaling": None}, indent=2)
    (folder / "config.json").write_text(text, encoding, newline="\r\n")
    assert Shards(folder).generate([5, 6, 7], 3) == Shards(tiny).generate([5, 6, 7], 3)


def test_the_fingerprint_follows_weights_and_settings_but_not_the_rank(tiny, folder):
    original = load(tiny).fingerprint
    assert load(folder, rank=1, proportions=(1, 1)).fingerprint == original
    assert load(folder, quantize="int8").fingerprint != original
    tensors = load_file(tiny / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"] *= torch.tensor(1.01)
    save_file(tensors, folder / "model.safetensors")
    assert load(folder).fingerprint != original


@pytest.mark.parametrize("damage", models.UNREADABLE)
@pytest.mark.parametrize(
    "name",
    [
        "config.json", "model.safetensors", "model.safetensors.index.json", "quantize_config.json",
        "quant_config.json", "hf_quant_config.json", "tokenizer.json",
    ],
)  # fmt: skip
def test_a_file_that_cannot_be_read_is_never_taken_for_absent(folder, name, damage):
    if "index" in name:
        (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    if name == "hf_quant_config.json":  # which is read only beside quantized weights
        tensors = load_file(folder / "model.safetensors")
        tensors["model.layers.0.mlp.up_proj.weight"] = torch.zeros(320, 96, dtype=torch.uint8)
        save_file(tensors, folder / "model.safetensors")
    models.make_unreadable(folder / name, damage)
    with pytest.raises(LoadError, match=f"{name}.*{damage}"):
        (tokenizer_digest if name == "tokenizer.json" else load)(folder)
