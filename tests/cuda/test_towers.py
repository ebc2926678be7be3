"""The vision towers on the `cuda` back end, against transformers' features."""

import math

import pytest
import torch

from shardline_shard.runner.load import load
from support import vision


@pytest.mark.full
@pytest.mark.parametrize("name", vision.FAMILIES)
def test_features_agree_with_transformers(tmp_path, dtype, name):
    # Gemma 4 enlarges every picture to hundreds of patches, so one block has to do.
    changes = {"num_hidden_layers": 1} if name == "gemma4" else {}
    folder, picture = vision.write(name, tmp_path, vision=changes), vision.picture(30, 12)
    encodings = load(folder, dtype, kernels="cuda").tower.encode(vision.tiles(folder, picture))
    assert vision.relative_error(encodings, folder, picture) < (
        0.01 if dtype == "float16" else 0.06
    )


def test_tiles_share_a_pass_on_a_simulated_gpu(simulated, tmp_path):
    folder = vision.write("qwen3_vl", tmp_path)
    pictures = [vision.picture(16, 16), vision.picture(16, 16, 1), vision.picture(8, 32, 2)]
    tiles = [tile for picture in pictures for tile in vision.tiles(folder, picture)]
    for picture, encoding in zip(
        pictures, load(folder, "bfloat16").tower.encode(tiles), strict=True
    ):
        assert encoding.is_cuda
        assert vision.relative_error([encoding], folder, picture) < 0.06


@pytest.mark.parametrize(
    "name", ["qwen3_vl", *(pytest.param(n, marks=pytest.mark.full) for n in ("gemma3", "gemma4"))]
)
def test_the_working_memory_covers_any_number_of_tiles(simulated, tmp_path, name):
    simulated.runs_kernels = False
    folder = vision.write(name, tmp_path)
    tower, (tile, *_) = load(folder).tower, vision.tiles(folder, vision.picture(64, 64))
    before = torch.cuda.memory_allocated()
    encodings = tower.encode([tile] * (17_000 // math.prod(tower.patches.grid(tile))))
    used = torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in encodings)
    assert tower.working_bytes / 3 < used < tower.working_bytes
