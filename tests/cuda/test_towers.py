"""The vision towers on the `cuda` back end, against transformers' features."""

import pytest
import torch

from shardline_shard.runner.load import load
from support import vision

QUICK = ("idefics3", "qwen3_vl", "gemma4")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.full) for n in vision.NAMES]
)
def test_features_agree_with_transformers(tmp_path, dtype, name):
    folder, picture = vision.write(name, tmp_path), vision.picture(30, 12)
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


@pytest.mark.parametrize("name", QUICK)
def test_the_working_memory_covers_any_number_of_tiles(simulated, tmp_path, name):
    simulated.runs_kernels = False
    folder = vision.write(name, tmp_path)
    tower, (tile, *_) = load(folder).tower, vision.tiles(folder, vision.picture(64, 64))
    before = torch.cuda.memory_allocated()
    encodings = tower.encode([tile] * 300)
    used = torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in encodings)
    assert tower.working_bytes / 3 < used < tower.working_bytes
