"""Adapters on the `cuda` back end, against peft."""

import random

import pytest
import torch

from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.runner import device
from shardline_shard.runner.load import load
from support import models, oracle
from support.cases import long
from support.direct import Direct

pytest.importorskip("peft")
from support import adapters

PROMPT = random.Random(0).choices(range(400), k=9)


@pytest.fixture
def base(tmp_path):
    return models.llama(tmp_path / "base", hidden_size=96, intermediate_size=136)


def check(base, dtype, truth, uses, scalings_frozen_at=None):
    model = load(base, dtype, kernels="cuda")
    driver = Direct(model, 16, uses, scalings_frozen_at)
    runner = device.runner(model, driver.config, TensorParallelGroup(), driver.store)
    oracle.check(truth, PROMPT, driver.generate(runner.step, PROMPT, 3), 0.05)


def test_dora_the_embedding_the_head_and_a_control_vector(base, dtype, tmp_path):
    model = adapters.lora(
        base, tmp_path / "a", r=20, use_dora=True, target_modules=["k_proj", "up_proj", "lm_head"]
    )
    adapters.lora(base, tmp_path / "b", target_modules=["embed_tokens"])
    model.load_adapter(tmp_path / "b", "b")
    model.base_model.set_adapter(["default", "b"])
    direction = torch.randn(96, generator=torch.Generator().manual_seed(0))
    adapters.control_vector(tmp_path / "v.gguf", {1: direction})
    truth = adapters.steered(model.eval(), model.base_model.model.model.layers, {1: direction / 2})
    check(base, dtype, truth, [tmp_path / "a", tmp_path / "b", (tmp_path / "v.gguf", 0.5)])


@long
def test_xlora_that_freezes(base, dtype, tmp_path):
    targets = [["v_proj", "down_proj"], ["v_proj"], ["o_proj"]]
    _, model = adapters.xlora(base, tmp_path / "x", targets, xlora_depth=2, scaling_pass_value=0.3)
    check(base, dtype, adapters.frozen(model, 9), [tmp_path / "x"], scalings_frozen_at=9)
