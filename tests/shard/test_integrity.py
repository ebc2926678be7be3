"""Weights that are damaged, that the model does not use, or that change on disk."""

import os
import re
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from shardline_proto.checkpoint_files import TOOL_TEMPLATE
from shardline_shard.common.errors import LoadError
from shardline_shard.models.loader import load, open_checkpoint
from shardline_shard.quantizer.job import Job
from shardline_shard.quantizer.solver import Grid
from shardline_shard.runner.draft_model import load_draft
from shardline_shard.weights.gguf.files import open_gguf
from shardline_shard.weights.scan import scan
from support import families, gguf_files, models, quantizers
from support.shards import Shards

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def set_last_value(folder, name, value):
    def change(key, tensor):
        if key == name:
            as_bytes = tensor.dtype == torch.float8_e4m3fn
            (tensor.view(torch.uint8) if as_bytes else tensor).view(-1)[-1] = value
        return {key: tensor}

    families.rewrite(folder, change)


def add_tensors(folder, tensors):
    families.rewrite(folder, lambda name, tensor: {name: tensor} | tensors)


def flip_bit(path, offset):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def test_the_fingerprint_covers_every_byte_and_is_the_same_on_every_rank(tmp_path):
    folder = models.llama(tmp_path, vocab_size=6000)  # the embedding spans three checksum chunks
    model = load(folder)
    entry, found = model.checkpoint.files.entry("embed_tokens.weight"), {model.fingerprint}
    offsets = [0, 5000, 2**20 - 2, 2**20, entry.size // 3, entry.size - 2]
    for offset in offsets:
        flip_bit(entry.file, entry.offset + offset)
        ranks = [load(folder, rank=r, proportions=(1, 2), threads=r + 1) for r in (0, 1)]
        (fingerprint,) = {rank.fingerprint for rank in ranks}
        found.add(fingerprint)
        flip_bit(entry.file, entry.offset + offset)
    assert len(found) == len(offsets) + 1 and load(folder).fingerprint == model.fingerprint


def _written_with_its_time_set_back(path):
    before = path.stat()
    flip_bit(path, before.st_size - 2)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        _written_with_its_time_set_back,
        lambda path: os.truncate(path, 1000),
        lambda path: Path(shutil.copy(path, path.with_name("new"))).replace(path),
        Path.unlink,
    ],
    ids=["written", "truncated", "replaced", "removed"],
)
def test_a_file_that_changes_while_it_is_loaded_is_refused(folder, change):
    def progress(layers):
        yield layers[0]
        change(folder / "model.safetensors")
        yield from layers[1:]

    with pytest.raises(LoadError, match=r"model.safetensors has changed or gone"):
        load(folder, progress=progress)


def test_a_new_mode_or_hard_link_while_loading_is_no_change(folder, tiny, monkeypatch):
    """Kubernetes sets the modes in a shared volume whenever another pod mounts it."""
    path = folder / "model.safetensors"

    def opened(model):
        found = open_checkpoint(model)
        path.chmod(0o660)
        return found

    def progress(layers):
        yield layers[0]
        (folder / "backup").hardlink_to(path)
        yield from layers[1:]

    expected = load(tiny).fingerprint
    monkeypatch.setattr("shardline_shard.models.loader.open_checkpoint", opened)
    assert load(folder, progress=progress).fingerprint == expected


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_a_loaded_model_does_not_depend_on_its_files(tmp_path, kernels):
    families.write("mixtral", tmp_path)
    # float32 needs no conversion, so a back end could mistakenly keep a view of the file.
    families.rewrite(tmp_path, lambda name, tensor: {name: tensor.float()})
    shards, path = Shards(tmp_path, kernels), tmp_path / "model.safetensors"
    before = shards.generate([5, 6, 7], 8)
    path.write_bytes(bytes(path.stat().st_size))
    assert shards.generate([5, 6, 7], 8) == before


def test_a_read_after_loading_fails_while_the_tensor_differs_from_the_loaded_one(folder):
    checkpoint = load(folder).checkpoint
    entry, before = (
        checkpoint.files.entry("norm.weight"),
        checkpoint.floats("norm.weight", 192).clone(),
    )
    flip_bit(entry.file, entry.offset + 100)
    with pytest.raises(LoadError, match="has changed"):
        checkpoint.floats("norm.weight", 192)
    flip_bit(entry.file, entry.offset + 100)
    assert torch.equal(checkpoint.floats("norm.weight", 192), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_float_that_is_not_finite_is_named_on_every_rank(tmp_path, dtype):
    folder, largest = models.llama(tmp_path, dtype), torch.finfo(dtype).max
    for name in (UP, "model.norm.weight"):
        for value in (torch.nan, -torch.nan, torch.inf, -torch.inf):
            set_last_value(folder, name, value)
            with pytest.raises(LoadError, match=f"{name} has values that are not finite"):
                load(folder, rank=0, proportions=(1, 1), quantize="int4")
        set_last_value(folder, name, largest if name == UP else -largest)
    assert load(folder).dtype == dtype


def test_the_draft_model_and_the_quantizer_refuse_a_weight_that_is_not_finite(folder):
    set_last_value(folder, "lm_head.weight", torch.nan)
    with pytest.raises(LoadError, match=r"--draft-model: .*lm_head.weight .* not finite"):
        load_draft(folder, "auto", None, "cpu", 1, 0)
    with pytest.raises(LoadError, match=r"lm_head.weight .* not finite"):
        Job(folder, Grid(4, 32, True), torch.device("cpu"))


@pytest.mark.parametrize(
    ("family", "method", "ending", "value"),
    [
        ("mistral", "gptq", "down_proj.scales", torch.nan),
        ("mistral", "awq", "q_proj.scales", torch.inf),
        ("mistral", "fp8", "o_proj.weight_scale_inv", torch.nan),
        ("mistral", "fp8", "o_proj.weight", 0x7F),
        ("mistral", "fp8", "o_proj.weight", 0xFF),
        ("gpt_oss", "mxfp4", "down_proj_scales", 255),
        ("mistral", "nvfp4", "o_proj.weight_scale", 0x7F),
        ("mistral", "nvfp4", "o_proj.weight_global_scale", torch.nan),
        ("mistral", "nvfp4", "o_proj.weight_global_scale", 0),
        ("mistral", "modelopt", "up_proj.weight_scale_2", torch.nan),
        ("mistral", "mixed-precision", "k_proj.weight_scale", 255),
        ("mistral", "w8a8", "o_proj.weight_scale", torch.inf),
        ("starcoder", "awq", "mlp.act.scales", 0),
    ],
)
def test_a_quantized_weight_that_is_not_finite_is_named(tmp_path, family, method, ending, value):
    families.write(family, tmp_path / "float", num_hidden_layers=1)
    folder = quantizers.quantize(method, tmp_path / "float", tmp_path / "quantized")
    name = next(key for key in load_file(folder / "model.safetensors") if key.endswith(ending))
    set_last_value(folder, name, value)
    with pytest.raises(
        LoadError, match=f"{ending} has (values that are not finite|a scale of zero)"
    ):
        load(folder)


@pytest.mark.parametrize("name", "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K".split())  # noqa: SIM905
def test_a_gguf_block_is_refused_exactly_when_the_gguf_package_finds_it_not_finite(tmp_path, name):
    kind = gguf_files.TYPES[name]
    size = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.full((2**20 // size + 9, size), 0x11, np.uint8)  # more than one chunk
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_tensor("w", blocks, raw_dtype=kind)
    path, refused = gguf_files.finish(writer), 0
    for offset in range(0, size, 2):
        block = blocks[:1].copy()
        block[0, offset : offset + 2] = 0x00, 0xFC  # minus infinity, where it is a float16
        entry = open_gguf(path)[1].entry("w")
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), block.tobytes(), entry.offset + entry.size - size)
        files = open_gguf(path)[1]
        files.data("w")
        with np.errstate(all="ignore"):
            finite = np.isfinite(gguf.dequantize(block, kind)).all()
        if finite:
            scan(files, 1)
        else:
            refused += 1
            with pytest.raises(LoadError, match="w has values that are not finite"):
                scan(files, 1)
    assert refused


def test_a_weight_that_overflows_the_chosen_dtype_is_named(tmp_path):
    folder = models.llama(tmp_path, torch.bfloat16)
    set_last_value(folder, UP, -70000)
    with pytest.raises(LoadError, match=r"layers.1.mlp.up_proj .* too large for float16.*bfloat16"):
        load(folder, dtype="float16")
    assert load(folder, dtype="float32").dtype == torch.float32


def test_a_config_with_too_few_layers_is_refused(folder, tmp_path):
    path = gguf_files.write(folder, tmp_path / "a.gguf", "llama", keys={"block_count": 1})
    with pytest.raises(LoadError, match=r"blk.1.attn_k.weight and 8 more.*fewer layers"):
        load(path)
    models.edit_json(folder / "config.json", num_hidden_layers=1)
    with pytest.raises(
        LoadError, match=r"model.layers.1.input_layernorm.weight and 8 more.*fewer layers"
    ):
        load(folder)
    with pytest.raises(LoadError, match="fewer layers"):
        Job(folder, Grid(4, 32, True), torch.device("cpu"))


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.0.mlp.up_proj.lora_A.weight",
        "model.norm.bias",
        "lm_head.bias",
    ],
)
def test_a_stray_tensor_is_refused_by_name(folder, name):
    add_tensors(folder, {name: torch.ones(192)})
    with pytest.raises(LoadError, match=f"does not use the tensor {re.escape(name)};"):
        load(folder, progress=lambda _: pytest.fail("loading began"))


def test_known_extras_change_nothing(tmp_path, caplog):
    folder = models.llama(tmp_path, tie_word_embeddings=True)
    before = Shards(folder).generate([5, 6, 7], 3)
    names = [
        "model.layers.0.self_attn.rotary_emb.inv_freq", "model.rotary_emb.cos_cached",
        "model.layers.0.self_attn.q_scale", "model.layers.0.mlp.up_proj.input_scale",
        "vision_tower.a.weight", "model.multi_modal_projector.a", "mtp.fc.weight",
        "model.layers.2.eh_proj.weight", "v_head.summary.weight",
        "model.layers.0.mlp.up_proj.act_scale", "model.layers.0.self_attn.k_proj.output_scale",
    ]  # fmt: skip
    extras = dict.fromkeys(names, torch.full((4,), torch.nan))
    extras["model.layers.0.mlp.up_proj.bias"] = torch.zeros(320)
    extras["model.layers.0.mlp._extra_state"] = torch.zeros(0, dtype=torch.uint8)
    extras["lm_head.weight"] = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    add_tensors(folder, extras)
    models.edit_json(folder / "config.json", num_nextn_predict_layers=1)
    assert Shards(folder).generate([5, 6, 7], 3) == before and not caplog.text

    set_last_value(folder, "lm_head.weight", 1)
    assert Shards(folder).generate([5, 6, 7], 3) == before
    assert "lm_head.weight differs from the embedding" in caplog.text


def test_float_weights_load_beside_the_settings_of_a_quantizer_that_is_not_supported(folder, tiny):
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "MXFP8"}}')
    assert load(folder).fingerprint == load(tiny).fingerprint
    add_tensors(folder, {UP: torch.zeros(320, 192).to(torch.float8_e4m3fn)})
    with pytest.raises(LoadError, match="ModelOpt's MXFP8 is not supported"):
        load(folder)


def test_gpt2s_masks_are_known_extras(tmp_path):
    before = Shards(models.gpt2(tmp_path)).generate([5, 6, 7], 3)
    masks = {"bias": torch.ones(1, 1, 8, 8).bool().tril(), "masked_bias": torch.tensor(-torch.inf)}
    add_tensors(tmp_path, {f"transformer.h.1.attn.{name}": mask for name, mask in masks.items()})
    assert Shards(tmp_path).generate([5, 6, 7], 3) == before


def test_what_the_quantizer_writes_keeps_extras_and_templates_and_loads(tmp_path):
    source, target = models.gpt2(tmp_path / "float", n_embd=64, n_head=4), tmp_path / "gptq"
    add_tensors(source, {"transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8).tril()})
    (source / TOOL_TEMPLATE).parent.mkdir()
    (source / TOOL_TEMPLATE).write_text("tools")
    target.mkdir()
    Job(source, Grid(4, 32, True), torch.device("cpu")).run([list(range(64))], target)
    assert load(target).quantization == "gptq" and (target / TOOL_TEMPLATE).read_text() == "tools"


def test_an_adapter_beside_weights_with_no_index_is_not_part_of_them(folder, tiny):
    (folder / "model.safetensors").rename(folder / "weights.safetensors")
    (folder / "adapter_model.safetensors").write_bytes(b"")
    assert load(folder).fingerprint == load(tiny).fingerprint
