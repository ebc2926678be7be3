"""Pooling models on the `cuda` back end, against the reference back end."""

import random

import pytest

from shardline_shard.common.errors import LoadError
from shardline_shard.ops.cuda.kernels import rowwise
from shardline_shard.runner.pooling import self_check
from shardline_shard.runner.pooling.warm_up import warm_up
from support import encoders
from support.pooling_shards import PoolingShards

MODES = ("cls", "max", "mean", "weightedmean")
ONE_LAYER = {"num_hidden_layers": 1}
TEXTS = [random.Random(n).choices(range(4, 400), k=n) for n in (3, 1, 21)]
MODELS = {
    "mpnet": lambda folder: encoders.embedder(folder, "mpnet", MODES, ONE_LAYER),
    "reranker": lambda folder: encoders.reranker(folder, labels=5, **ONE_LAYER),
    "qwen3": lambda folder: encoders.qwen3_embedder(folder, changes=ONE_LAYER),
}


@pytest.fixture(autouse=True)
def no_self_check(request, monkeypatch):
    if "self_check" not in request.node.name:
        monkeypatch.setattr(self_check, "check_encoder", lambda *_, **__: None)


def check(folder, tolerance, **options):
    shards = PoolingShards(folder, "cuda", step_tokens=16, **options)
    ours = shards.pool(TEXTS, second_segments=[1, 1, 9])
    theirs = PoolingShards(folder, "reference").pool(TEXTS, second_segments=[1, 1, 9])
    assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max() < tolerance
    return shards.models[0]


@pytest.mark.parametrize("name", ["mpnet", "reranker", "qwen3"])
def test_it_agrees_with_the_reference(tmp_path, name, dtype):
    check(MODELS[name](tmp_path), 0.01 if dtype == "float16" else 0.05, dtype=dtype)


@pytest.mark.full
def test_int8(tmp_path):
    check(MODELS["mpnet"](tmp_path), 0.05, quantize="int8")


@pytest.mark.full
@pytest.mark.parametrize("name", MODELS)
def test_every_tensor_is_on_the_right_device(tmp_path, simulated, name):
    model = check(MODELS[name](tmp_path), 0.05, dtype="bfloat16")
    assert model.ops.device.type == "cuda"
    simulated.runs_kernels = False
    warm_up(model, 32)


@pytest.mark.full
def test_the_self_check_finds_a_wrong_kernel(tmp_path, monkeypatch):
    folder = MODELS["mpnet"](tmp_path)
    assert not PoolingShards(folder, "cuda", quantize="int8").models[0].ops.fallbacks
    monkeypatch.setattr(rowwise, "activate", lambda x, *_: x)
    with pytest.raises(LoadError, match="activation failed its self-check"):
        PoolingShards(folder, "cuda")
