"""The Triton kernels of encoders, vision towers and image tokens, against the reference."""

from dataclasses import replace

import pytest
import torch

from shardline_shard.models import loader
from shardline_shard.ops.cuda.kernels import full_attention as attention_kernel
from shardline_shard.ops.cuda.kernels import rowwise
from shardline_shard.ops.cuda.kernels.attention import tile_tokens
from shardline_shard.ops.interface import Heads
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.runner.self_check import _Checks, self_check
from support import vision
from support.attention_cases import FULL_HEADS, attend_with_images, full_attention, rope_and_bias
from support.cases import attention_variants

REFERENCE = ReferenceOps()
LENGTHS = [1, 70, 2, 17]


def assert_close(ops, actual, expected):
    error = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.max() < (0.002 if ops.dtype == torch.float16 else 0.016)


@pytest.mark.parametrize("heads", FULL_HEADS, ids=str)
def test_full_attention(ops, heads):
    qkv = torch.randn(sum(LENGTHS), heads.qkv_width).to(ops.dtype)
    extras = rope_and_bias(heads, len(qkv)) if heads.size > 64 else ()
    expected = full_attention(REFERENCE, qkv, heads, LENGTHS, *extras)
    for fallbacks in set(), {"full_attention"}:
        ops.fallbacks = fallbacks
        assert_close(ops, full_attention(ops, qkv, heads, LENGTHS, *extras), expected)


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_other_segments_change_no_bit_even_with_nans(ops):
    heads = Heads(1, 1, 32, 1)
    qkv = torch.full((sum(LENGTHS), heads.qkv_width), torch.nan)
    qkv[1:71].normal_()
    alone = full_attention(ops, qkv[1:71], heads, [70])
    assert torch.equal(full_attention(ops, qkv, heads, LENGTHS)[1:71], alone)


@pytest.mark.parametrize(("variant", "sees_ahead"), [("window, sinks", True), ("plain", False)])
def test_image_rows_in_paged_attention(ops, variant, sees_ahead):
    heads, images = Heads(2, 1, 16, 2), [(3, 10), (20, 140)]
    qkv = torch.randn(150, heads.qkv_width).to(ops.dtype)
    ops._num_sms = 24  # so that contexts are split

    def run(back_end, tile=None):
        params = attention_variants(heads, back_end.device)[variant]
        params, kv_type = replace(params, sees_ahead=sees_ahead), str(ops.dtype).split(".")[1]
        return attend_with_images(back_end, qkv, params, kv_type, images, [15], tile)

    assert_close(ops, run(ops, tile_tokens(heads)), run(REFERENCE))


@pytest.mark.parametrize("add", [False, True])
def test_put_rows(ops, add):
    x, source = torch.randn(3, 1031), torch.randn(5, 2062)
    index = torch.tensor([4, -1, 0], dtype=torch.int32)
    ours, truth = (
        o.put_rows(
            x.to(o.device, copy=True), source.to(o.device)[:, 1031:], index.to(o.device), add
        )
        for o in (ops, REFERENCE)
    )
    assert torch.equal(ours.cpu(), truth)


def test_the_self_check_finds_wrong_kernels_of_a_vision_model(tmp_path, monkeypatch):
    vision.write("qwen3_vl", tmp_path)
    model, right = loader.load(tmp_path, kernels="cuda"), attention_kernel.full_attention
    for name in vars(_Checks):
        if not name.startswith("_") and name not in ("full_attention", "put_rows"):
            monkeypatch.setattr(_Checks, name, lambda _: ())
    self_check(model, strict=True)
    monkeypatch.setattr(attention_kernel, "full_attention", lambda *args: right(*args) * 1.1)
    monkeypatch.setattr(rowwise, "put_rows", lambda *args: None)
    self_check(model, strict=False)
    assert model.decoder.ops.fallbacks == {"full_attention", "put_rows"}
