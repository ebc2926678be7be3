"""Each vision tower against transformers' features, and what a bad checkpoint gets."""

import json
import re
import shutil
from functools import cache

import pytest
import torch

from shardline_shard.common.errors import LoadError
from shardline_shard.runner.load import load
from support import families, models, quantizers, vision

PICTURE = vision.picture(90, 50)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda name: vision.write(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def copy(written, tmp_path):
    return lambda name: shutil.copytree(written(name), tmp_path / name)


def error_of(folder, tower, picture=PICTURE):
    return vision.relative_error(tower.encode(vision.tiles(folder, picture)), folder, picture)


def edit(folder, file, section=None, **changes):
    if section:
        changes = {section: json.loads((folder / file).read_text())[section] | changes}
    models.edit_json(folder / file, **changes)


@pytest.mark.parametrize(
    ("kernels", "dtype", "tolerance"),
    [("reference", "float32", 1e-5), ("cpu", "float32", 1e-5), ("cpu", "auto", 3e-3)],
)
@pytest.mark.parametrize("name", vision.NAMES)
def test_features_agree_with_transformers(written, name, kernels, dtype, tolerance):
    tower = load(written(name), dtype, kernels=kernels).tower
    for picture in PICTURE, vision.picture(21, 77, seed=1):
        assert error_of(written(name), tower, picture) < tolerance
    assert tower.sees_ahead == (name in ("gemma3", "gemma4_moe"))
    (example,) = tower.encode([torch.zeros(*tower.example_size, 3, dtype=torch.uint8)])
    assert example[0].nbytes == tower.token_bytes


@pytest.mark.parametrize("name", vision.FAMILIES)
def test_a_tile_has_the_same_bits_in_any_company_and_on_any_shard(written, name):
    pictures = PICTURE, vision.picture(90, 50, seed=1), vision.picture(30, 70, seed=2)
    tiles = [tile for picture in pictures for tile in vision.tiles(written(name), picture)]
    together = load(written(name), "bfloat16", kernels="cpu").tower.encode(tiles)
    other = load(written(name), "bfloat16", kernels="cpu", threads=2, rank=1, proportions=(1, 1))
    for tile, encoding in reversed([*zip(tiles, together, strict=True)]):
        assert torch.equal(other.tower.encode([tile])[0], encoding)
        assert encoding.untyped_storage().nbytes() == encoding.nbytes


def test_idefics3_drops_leftover_pixels_and_rounds_positions_as_transformers_does(tmp_path):
    # As in SmolVLM-2.2B, the patches do not fill a tile. With 25 a side, rounding moves some.
    folder = vision.write("idefics3", tmp_path, vision={"image_size": 102}, scale_factor=5)
    edit(folder, "preprocessor_config.json", max_image_size={"longest_edge": 102})
    assert error_of(folder, load(folder, "float32", kernels="reference").tower) < 1e-5


def test_gemma4_with_shared_kv_heads_and_open_bounds(tmp_path):
    changes = {"num_key_value_heads": 1, "standardize": False}
    folder = vision.write("gemma4", tmp_path, vision=changes)
    families.rewrite(folder, lambda name, x: {name: x * torch.inf if "output_max" in name else x})
    assert error_of(folder, load(folder, "float32", kernels="cpu").tower) < 1e-3


def test_gemma3_under_the_names_of_published_checkpoints(copy):
    folder = copy("gemma3")
    older = "vision_tower.vision_model."
    families.rewrite(folder, lambda name, x: {name.replace("vision_tower.", older): x})
    assert error_of(folder, load(folder, "float32", kernels="reference").tower) < 1e-5


def test_colours_come_from_the_newer_processor_file_first(written, copy):
    folder = copy("qwen3_5")
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    edit(folder, "preprocessor_config.json", image_mean=0)
    assert error_of(written("qwen3_5"), load(folder, "float32").tower) > 0.1
    edit(folder, "processor_config.json", image_processor=settings)
    assert error_of(written("qwen3_5"), load(folder, "float32").tower) < 1e-3


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantize_gives_the_tower_eight_bits(written, quantize):
    folder = written("qwen3_vl")
    assert 3e-3 < error_of(folder, load(folder, quantize=quantize, kernels="cpu").tower) < 0.06


# The first has a tower in floats beside quantized text layers. The second quantizes both.
@pytest.mark.parametrize(("name", "method"), [("qwen3_vl", "gptq"), ("gemma4_moe", "fp8")])
def test_quantized_checkpoints(copy, tmp_path, name, method):
    folder = copy(name)
    quantized = quantizers.quantize(method, folder, tmp_path / "quantized")
    assert error_of(folder, load(quantized, "float32", kernels="cpu").tower) < 1e-3


@pytest.mark.parametrize(
    ("name", "size"), [("idefics3", (32, 64)), ("gemma3", (8, 8)), ("qwen3_5", (12, 8)),
                       ("qwen3_vl", (3, 8)), ("gemma4", (8, 648))],
)  # fmt: skip
def test_a_tile_of_the_wrong_size_is_refused(written, name, size):
    tower = load(written(name), "float32").tower
    with pytest.raises(ValueError, match="a tile"):
        tower.encode([torch.zeros(*size, 3, dtype=torch.uint8)])
    assert error_of(written(name), tower) < 1e-3


VISION, PROCESSOR = ("config.json", "vision_config"), ("preprocessor_config.json",)


@pytest.mark.parametrize(
    ("name", "place", "key", "value"),
    [
        ("idefics3", VISION, "num_hidden_layers", 10**9),
        ("idefics3", VISION, "patch_size", 64),
        ("idefics3", VISION, "image_size", 10**9),
        ("idefics3", VISION, "num_attention_heads", 5),
        ("idefics3", VISION, "hidden_act", 7),
        ("idefics3", ("config.json",), "scale_factor", 3),
        ("idefics3", (*PROCESSOR, "max_image_size"), "longest_edge", 64),
        ("idefics3", PROCESSOR, "image_std", [1, 0, 1]),
        ("idefics3", PROCESSOR, "image_mean", [0.5, 0.5]),
        ("idefics3", PROCESSOR, "rescale_factor", -1),
        ("gemma3", ("config.json",), "mm_tokens_per_image", 15),
        ("gemma3", VISION, "layer_norm_eps", -1),
        ("gemma3", (*PROCESSOR, "size"), "width", 64),
        ("qwen3_vl", VISION, "depth", 10**9),
        ("qwen3_vl", VISION, "num_heads", 8),
        ("qwen3_vl", VISION, "out_hidden_size", 64),
        ("qwen3_vl", VISION, "spatial_merge_size", 0),
        ("qwen3_vl", VISION, "deepstack_visual_indexes", [0, 3]),
        ("qwen3_vl", VISION, "deepstack_visual_indexes", [[0]]),
        ("qwen3_vl", PROCESSOR, "merge_size", 1),
        ("gemma4", VISION, "head_dim", 22),
        ("gemma4", VISION, "num_key_value_heads", 3),
        ("gemma4", VISION, "position_embedding_size", "many"),
        ("gemma4", PROCESSOR, "pooling_kernel_size", 3),
    ],
)
def test_an_absurd_setting_is_refused_by_its_name(copy, name, place, key, value):
    folder = copy(name)
    edit(folder, *place, **{key: value})
    with pytest.raises(LoadError, match=f"{place[0]}.*{key}`.*--text-only"):
        load(folder)


def test_a_tower_that_lacks_one_tensor_is_refused(copy):
    folder = copy("gemma3")
    families.rewrite(folder, lambda name, x: {} if "1.mlp.fc2.bias" in name else {name: x})
    with pytest.raises(LoadError, match=re.escape("layers.1.mlp.fc2.bias")):
        load(folder)
    assert load(folder, text_only=True).tower is None


TEXT_ONLY = {
    "does not have its weights": lambda folder: families.rewrite(
        folder, lambda name, x: {} if "vision" in name else {name: x}
    ),
    "preprocessor_config.json is missing": lambda folder: (folder / PROCESSOR[0]).unlink(),
    "'quick_gelu' is not supported": lambda folder: edit(
        folder, *VISION, hidden_activation="quick_gelu"
    ),
    "clamp one input differently": lambda folder: families.rewrite(
        folder, lambda name, x: {name: x / 2 if "k_proj.input_max" in name else x}
    ),
}


@pytest.mark.parametrize("reason", TEXT_ONLY)
def test_a_tower_that_cannot_run_leaves_a_text_model(copy, caplog, reason):
    TEXT_ONLY[reason](folder := copy("gemma4"))
    assert load(folder).tower is None
    (line,) = [message for message in caplog.messages if "text only" in message]
    assert reason in line


@pytest.mark.full
def test_smolvlm_agrees_with_transformers():
    folder, picture = models.hub(vision.SMOL_VLM), vision.picture(800, 200)
    assert error_of(folder, load(folder, kernels="cpu").tower, picture) < 5e-3
