"""Published configs are accepted, and ask for just the tensors that transformers' model has."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from shardline_shard.layers.partition import Partition
from shardline_shard.models.cache import CacheLayout
from shardline_shard.models.decoder import load_decoder
from shardline_shard.models.families import read_spec
from shardline_shard.models.loader import check_config
from shardline_shard.ops.interface import BLOCK_SIZE, KvFormat
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.weights import folder
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import Entry, TensorFiles
from support import oracle

CONFIGS = Path(__file__).parents[3] / "shared/configs"
NAMES = sorted(path.parent.name for path in CONFIGS.glob("*/config.json"))
pytestmark = pytest.mark.skipif(not NAMES, reason="needs the published configs")


def read(name, max_experts=None):
    """The config of the float model."""
    values = json.loads((CONFIGS / name / "config.json").read_text())
    for section in values, values.get("text_config", {}):
        section.pop("quantization_config", None)
        for key in ("num_experts", "num_local_experts", "n_routed_experts"):
            if max_experts and section.get(key):
                section[key] = min(section[key], max_experts)
    return values


def their_tensors(values):
    """By the names that transformers saves them under."""
    values = json.loads(json.dumps(values).replace('"kimi_k2"', '"deepseek_v3"'))
    config = transformers.AutoConfig.for_model(**values)
    with torch.device("meta"):
        model = oracle.auto_class(config).from_config(config)
    tied = model.all_tied_weights_keys
    return revert_weight_conversion(
        model, {k: x for k, x in model.state_dict().items() if k not in tied}
    )


def dry_run(values, monkeypatch, tmp_path, partition):
    """Loads a checkpoint that has those tensors, and no data."""
    entries = [
        Entry(tmp_path, None, key, tuple(x.shape), "F32", 0, 1)
        for key, x in their_tensors(values).items()
    ]

    def ones(files, name, shape, *_, **__):
        files.names_read.add(name)
        return torch.ones(()).expand(files.entry(name, shape).shape)

    monkeypatch.setattr(folder, "folder_entries", lambda _: entries)
    monkeypatch.setattr(TensorFiles, "read", ones)
    spec = read_spec(config := Config(values, "config.json"))
    checkpoint = folder.Folder(tmp_path, config, spec.prefixes)
    decoder = load_decoder(spec, checkpoint, ReferenceOps(), torch.float32, partition, dry_run=True)
    checkpoint.check_all_read()
    return decoder, checkpoint.files


@pytest.mark.parametrize("max_experts", [24, pytest.param(None, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", NAMES)
def test_names_and_shapes_are_those_of_transformers(monkeypatch, tmp_path, name, max_experts):
    check_config(CONFIGS / name)
    _, files = dry_run(read(name, max_experts), monkeypatch, tmp_path, Partition(7, (1,) * 8))
    unread = {key.partition(".")[0] for key in files.entries.keys() - files.names_read}
    assert unread <= {"visual", "vision_tower", "embed_vision", "mm_projector"}


@pytest.mark.parametrize(
    ("name", "values_per_token"),
    [
        ("deepseek-ai--DeepSeek-V3", 61 * (512 + 64)),
        ("nvidia--Gemma-4-31B-IT-NVFP4", 2 * (50 * 16 * 256 + 10 * 4 * 512)),
    ],
)
def test_the_cache_takes_what_its_arithmetic_says(monkeypatch, tmp_path, name, values_per_token):
    decoder, _ = dry_run(read(name, 16), monkeypatch, tmp_path, Partition())
    for kind, value_bytes in ("bfloat16", 2), ("int16", 2), ("fp8_e4m3fn", 1):
        layout = CacheLayout([block.cache_spec for block in decoder.blocks], KvFormat(kind))
        token_bytes = layout.kv_block_bytes * len(layout.windows) / BLOCK_SIZE
        assert 1 <= token_bytes / (values_per_token * value_bytes) < 1.1
