"""The CPU's paged attention, against the reference back end, in every KV cache type."""

from dataclasses import replace
from math import gcd

import pytest
import torch
from transformers.masking_utils import (
    and_masks,
    blockwise_overlay,
    causal_mask_function,
    or_masks,
    sliding_window_overlay,
)

from shardline_shard.ops.cpu import CpuOps
from shardline_shard.ops.interface import AttentionParams, Batch, Heads, KvFormat
from shardline_shard.ops.reference import ReferenceOps
from support.attention_cases import attend_with_images
from support.cases import ATTENTIONS, HEADS, LATENT, attention_variants

LENGTHS = [300, 1, 17, 130]


def store_and_attend(ops, qkv, params, cache, batch):
    return ops.attend(ops.store_kv(qkv, params, cache, batch), params, cache, batch)


def attend(ops, heads, dtype, inputs, chunk, variant="plain"):
    """Feeds all sequences together, `chunk` tokens of each at a time, into a cache of NaNs."""
    tables = torch.randperm(4 * 19, dtype=torch.int32).view(4, 19)
    params = attention_variants(heads)[variant]
    cache = ops.allocate_kv_cache(
        4 * 19 + 1, heads, KvFormat.of(dtype, gcd(heads.size, heads.latent))
    )
    cache.data.view(torch.uint8).fill_(255)  # NaN
    buffer, indices = (
        torch.zeros(sum(LENGTHS), inputs[0].shape[1]),
        torch.zeros(2, sum(LENGTHS), dtype=torch.int32),
    )
    replay = ops.record(
        lambda qkv, slots, positions: store_and_attend(
            ops, qkv, params, cache, Batch(positions, slots, tables)
        ),
        buffer,
        *indices,
    )
    out = [torch.zeros(length, heads.query * heads.value_size) for length in LENGTHS]
    for start in range(0, max(LENGTHS), chunk):
        rows = [(s, p) for s, n in enumerate(LENGTHS) for p in range(start, min(n, start + chunk))]
        if params.window:  # Like the router, free the blocks that have left the window.
            tables[:, : max(0, start + 1 - params.window) // 16] = 4 * 19
        indices[:, : len(rows)] = torch.tensor(rows).T
        buffer[: len(rows)] = torch.stack([inputs[s][p] for s, p in rows])
        for (slot, position), row in zip(rows, replay(len(rows)), strict=True):
            out[slot][position] = row
    return torch.cat(out)


def skip_without(cpu, dtype):
    if dtype == "int16" != cpu.compact_kv_type:
        pytest.skip("needs an int16 dot product")


def random_inputs(heads):
    torch.manual_seed(0)
    return [2 * torch.randn(length, heads.qkv_width) for length in LENGTHS]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_agrees_with_the_reference_and_chunking_changes_no_bit(cpu, heads, dtype):
    inputs = random_inputs(heads)
    unchunked = attend(cpu, heads, dtype, inputs, 300)
    torch.testing.assert_close(
        unchunked, attend(ReferenceOps(), heads, dtype, inputs, 300), atol=1e-4, rtol=1e-4
    )
    for chunk in (1, 37):
        assert torch.equal(attend(cpu, heads, dtype, inputs, chunk), unchunked)


@pytest.mark.parametrize(("dtype", "variant"), ATTENTIONS)
@pytest.mark.parametrize("heads", HEADS[:3], ids=str)
def test_variants_and_cache_types(cpu, heads, dtype, variant):
    inputs = random_inputs(heads)
    unchunked, truth = (
        attend(ops, heads, dtype, inputs, 300, variant) for ops in (cpu, ReferenceOps())
    )
    assert (unchunked - truth).norm() < 1e-3 * truth.norm()  # Rounding may change a rare code.
    for chunk in (1, 37):
        assert torch.equal(attend(cpu, heads, dtype, inputs, chunk, variant), unchunked)


@pytest.mark.parametrize("dtype", ["int8", "fp8_e4m3fn"])
def test_a_latent_cache_in_bytes(cpu, dtype):
    inputs = random_inputs(LATENT)
    unchunked, truth = (attend(ops, LATENT, dtype, inputs, 300) for ops in (cpu, ReferenceOps()))
    assert (unchunked - truth).norm() < 1e-3 * truth.norm()
    assert torch.equal(attend(cpu, LATENT, dtype, inputs, 1), unchunked)


@pytest.mark.parametrize("variant", ["plain", "window, sinks", "window of 1", "cap, slopes"])
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_int16_is_closer_to_float32_than_float16_is(cpu, heads, variant):
    skip_without(cpu, "int16")
    inputs = random_inputs(heads)
    truth = attend(ReferenceOps(), heads, "float32", inputs, 300, variant)
    int16, float16 = (attend(cpu, heads, t, inputs, 300, variant) for t in ("int16", "float16"))
    assert (int16 - truth).norm() < (float16 - truth).norm()
    for chunk in (1, 37):
        assert torch.equal(attend(cpu, heads, "int16", inputs, chunk, variant), int16)


@pytest.mark.parametrize("size", [-1e15, 1e-15, 0])
def test_int16_sums_do_not_overflow_with_equal_values_of_any_size(cpu, size):
    skip_without(cpu, "int16")
    out = attend(cpu, HEADS[0], "int16", [x * 0 + size for x in random_inputs(HEADS[0])], 300)
    torch.testing.assert_close(out, torch.full_like(out, size), atol=1e-25, rtol=1e-4)


def test_the_reference_agrees_with_torch():
    heads = HEADS[0]
    inputs = random_inputs(heads)
    q, k, v = inputs[0].view(300, 10, 64).transpose(0, 1).split([6, 2, 2])
    truth = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, enable_gqa=True
    )
    ours = attend(ReferenceOps(), heads, "float32", inputs, 50)[:300]
    torch.testing.assert_close(ours, truth.transpose(0, 1).flatten(1), atol=1e-4, rtol=1e-4)


def test_values_past_half_precision_saturate(cpu):
    inputs = [x * 0 + 1e6 for x in random_inputs(HEADS[1])]
    torch.testing.assert_close(
        attend(cpu, HEADS[1], "float16", inputs, 300).unique().mean(), torch.tensor(65504.0)
    )


@pytest.mark.parametrize("dtype", ["float16", "int16", "int8"])
def test_split_kv_and_shared_prefixes_change_no_bit(cpu, dtype):
    """Thirteen sequences share a prefix of 530 tokens, except one that shares only 300."""
    skip_without(cpu, dtype)
    torch.manual_seed(0)
    heads, lengths = HEADS[0], [530 + 9 * n for n in range(12)] + [700]
    params, width = attention_variants(heads)["plain"], (heads.query + 2 * heads.kv) * heads.size
    inputs, tables = torch.randn(13, 700, width), torch.arange(13 * 44).view(13, 44).int()
    for slot in range(1, 13):
        shared = (300 if slot == 5 else 530) // 16
        tables[slot, :shared], inputs[slot, : 16 * shared] = (
            tables[0, :shared],
            inputs[0, : 16 * shared],
        )
    cache = cpu.allocate_kv_cache(13 * 44, heads, KvFormat.of(dtype, heads.size))

    def run(ops, rows, cache=cache):
        slots, positions = torch.tensor(rows, dtype=torch.int32).T.contiguous()
        batch = Batch(positions, slots, tables)
        qkv = inputs[slots.long(), positions.long()]
        return ops.record(lambda x: store_and_attend(ops, x, params, cache, batch), qkv)(
            len(qkv)
        ).clone()

    uncached = [(s, p) for s, n in enumerate(lengths) for p in range(288 if s else 0, n)]
    uncached = [(s, p) for s, p in uncached if s in (0, 5) or p >= 528]
    last = [(slot, length - 1) for slot, length in enumerate(lengths)]
    expected = run(cpu, uncached)[[uncached.index(row) for row in last]]
    reference = ReferenceOps()
    format = KvFormat("float32") if dtype == "int16" else cache.format
    truth = run(reference, uncached, reference.allocate_kv_cache(13 * 44, heads, format))
    assert (expected - truth[[uncached.index(row) for row in last]]).norm() < 1e-3 * expected.norm()
    # One thread groups the rows by shared prefix, and eight threads use split-KV.
    for threads in (1, 8):
        ops = CpuOps(threads, cpu.name.removeprefix("cpu/"))
        assert torch.equal(run(ops, last), expected)
        assert torch.equal(run(ops, last[-1:]), expected[-1:])


IMAGES = [(3, 10), (20, 290), (290, 293), (505, 520)]


@pytest.mark.parametrize("sees_ahead", [False, True])
def test_the_reference_masks_an_image_as_transformers_does(sees_ahead):
    """With equal keys and one-hot values, a result is not zero just where a key is visible."""
    heads, blocks = Heads(1, 1, 32, 1), torch.full((1, 32), -1)
    blocks[0, 3:20], blocks[0, 20:24] = 0, 1
    masks = [causal_mask_function, *[blockwise_overlay(blocks)] * sees_ahead]
    mask = and_masks(or_masks(*masks), sliding_window_overlay(5))
    expected = mask(0, 0, torch.arange(32)[:, None], torch.arange(32))
    qkv = torch.cat([torch.zeros(32, 64), torch.eye(32)], 1)
    params = AttentionParams(heads, 1, window=5, sees_ahead=sees_ahead)
    out = attend_with_images(ReferenceOps(), qkv, params, "float32", [(3, 20), (20, 24)], [20])
    assert torch.equal(out > 0, expected)


@pytest.mark.parametrize(
    ("dtype", "variant"),
    [("float32", "cap, slopes"), ("float32", "window, sinks"), ("int16", "plain")],
)
def test_image_rows_see_ahead_and_chunking_changes_no_bit(cpu, dtype, variant):
    skip_without(cpu, dtype)
    torch.manual_seed(0)
    params = replace(attention_variants(HEADS[0])[variant], sees_ahead=True)
    qkv = torch.randn(530, HEADS[0].qkv_width)
    whole = attend_with_images(cpu, qkv, params, dtype, IMAGES, [])
    truth = attend_with_images(ReferenceOps(), qkv, params, "float32", IMAGES, [])
    assert ((whole - truth).norm(dim=1) < 1e-3 * truth.norm(dim=1)).all()
    cuts = [3, 10, 290, 293, 505, 520]
    assert torch.equal(attend_with_images(cpu, qkv, params, dtype, IMAGES, cuts), whole)
