"""Each Triton kernel against the `reference` back end."""

import pytest
import torch

from shardline_shard.layers.rope import Rope
from shardline_shard.ops.cuda.kernels import attention
from shardline_shard.ops.interface import Batch, Heads, KvFormat, Norm, QkNorm, Router, Routing
from shardline_shard.ops.quantize import quantize_rotated
from shardline_shard.ops.reference import ReferenceOps
from support.cases import (
    ATTENTIONS,
    HEADS,
    LONG,
    MOE_CASES,
    WEIGHTS,
    attention_variants,
    moe,
)

REFERENCE = ReferenceOps()


def random_pair(ops, *shape):
    """Gives a random tensor on the device, and the same values as float32 on the host."""
    x = torch.randn(shape).to(ops.dtype)
    return x.to(ops.device, copy=True), x.float()


def assert_close(ops, actual, expected, slack=1):
    error = (actual.float().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert actual.shape == expected.shape
    assert error.max() / slack < (0.002 if ops.dtype == torch.float16 else 0.016)


@pytest.mark.parametrize("width", [3, 64, 1001])
@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("added", [False, True])
def test_norm(ops, width, layer_norm, added):
    weight, bias, residual = torch.randn(width), torch.randn(width), torch.randn(5, width) + 1
    delta, host_delta = random_pair(ops, 5, width) if added else (None, None)

    def norm(device):
        return Norm(weight.to(device), bias.to(device) if layer_norm else None, 1e-5, layer_norm)

    actual = residual.to(ops.device, copy=True)
    assert_close(
        ops,
        ops.add_norm(actual, delta, norm(ops.device)),
        REFERENCE.add_norm(residual, host_delta, norm("cpu")),
    )
    assert_close(ops, actual, residual)


@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh", "relu", "clamped_silu"])
@pytest.mark.parametrize("gated", [False, True])
def test_activation(ops, kind, gated):
    x, host = random_pair(ops, 3, 2 * 1031)
    gain = None if gated else torch.rand(2 * 1031)
    actual = ops.activate(4 * x, kind, gated, None if gated else gain.to(ops.device))
    assert_close(ops, actual, REFERENCE.activate(4 * host, kind, gated, gain))


@pytest.mark.parametrize("widths", [None, (200, 70)])
def test_qk_norm(ops, widths):
    heads, weight, pair = Heads(7, 3, 20, 3, skipped=1), torch.randn(200), random_pair(ops, 3, 260)
    for back_end, x in zip((ops, REFERENCE), pair, strict=True):
        norm = QkNorm(weight.to(back_end.device), 1e-5, widths)
        back_end.qk_norm(x, heads, norm, widths and back_end.mean_squares(x, heads, widths))
    assert_close(ops, *pair)


@pytest.mark.parametrize(("name", "rows"), [*((name, 2) for name in MOE_CASES), ("float", 70)])
def test_moe(ops, name, rows):
    x, host = random_pair(ops, rows, 96)
    for fallbacks in (set(), {"experts", "linear"}):
        ops.fallbacks = fallbacks
        assert_close(ops, moe(ops, name)(x), moe(REFERENCE, name)(host), slack=2)


@pytest.mark.parametrize("rows", [1, *(pytest.param(n, marks=LONG) for n in (17, 64)), 70])
@pytest.mark.parametrize("name", WEIGHTS)
def test_linear(ops, name, rows):
    weight = WEIGHTS[name]()
    (x, host), (_, bias) = (
        random_pair(ops, rows, weight.shape[1]),
        random_pair(ops, weight.shape[0]),
    )
    bias = bias if rows % 2 else None
    expected = REFERENCE.linear(host, REFERENCE.matrix([weight], bias))
    for fallbacks in (set(), {"linear"}):
        ops.fallbacks = fallbacks
        assert_close(ops, ops.linear(x, ops.matrix([weight], bias)), expected)


def test_rotated_weights_alone_and_as_experts(ops):
    def rotated(outputs, inputs):
        return quantize_rotated(
            REFERENCE, [torch.randn(outputs, inputs) / 8], torch.rand(inputs) + 0.1
        )

    weights, router = [(rotated(40, 100), rotated(100, 20)) for _ in range(3)], torch.randn(3, 100)

    def results(back_end, x):
        experts = [[back_end.rotated_matrix(w, None) for w in pair] for pair in weights]
        forward = back_end.moe(
            Router(Routing(3, 2), router.to(back_end.device) / 8), experts, "silu"
        )
        return back_end.linear(x, experts[0][0]), forward(x, x)

    x, host = random_pair(ops, 3, 100)
    for fallbacks in (set(), {"experts", "linear"}):
        ops.fallbacks = fallbacks
        for actual, expected in zip(results(ops, x), results(REFERENCE, host), strict=True):
            assert_close(ops, actual, expected, slack=2)


@pytest.mark.parametrize("name", WEIGHTS)
def test_embedding(ops, name):
    weight = WEIGHTS[name]()
    ids = torch.arange(weight.shape[0] + 6, dtype=torch.int32)
    actual = ops.embed(ops.matrix([weight]), ids.to(ops.device), 3)
    assert_close(ops, actual[3:-3], REFERENCE.embed(REFERENCE.matrix([weight]), ids, 3)[3:-3])
    assert not actual[:3].any() and not actual[-3:].any()


def check_attention(ops, heads, runs, tables, cache, host_cache, rope, num_sms, variant="plain"):
    """Stores and attends on both back ends. A run is (slot, first position, token count)."""
    max_tile, tiles, rows = attention.tile_tokens(heads), [], []
    for slot, start, count in runs:
        tiles += [(len(rows) + at, min(max_tile, count - at)) for at in range(0, count, max_tile)]
        rows += [(start + i, slot) for i in range(count)]
    tensors = [
        *torch.tensor(rows, dtype=torch.int32).T,
        tables,
        torch.tensor(tiles, dtype=torch.int32),
    ]
    tensors = tensors[:3] if len(rows) == len(runs) else tensors
    batch = Batch(*(x.contiguous().to(ops.device) for x in tensors))
    qkv, host = random_pair(ops, len(rows), heads.qkv_width)
    ops._num_sms, params = num_sms, attention_variants(heads, ops.device)[variant]
    queries = ops.store_kv(qkv, params, cache, batch, None if rope is None else rope.to(ops.device))
    actual = ops.attend(queries, params, cache, batch)
    params = attention_variants(heads)[variant]
    queries = REFERENCE.store_kv(host, params, host_cache, Batch(*tensors), rope)
    expected = REFERENCE.attend(queries, params, host_cache, Batch(*tensors))
    if cache.data.is_floating_point():
        assert_close(ops, actual, expected)
    else:  # a difference in the last bit may change a quantized code
        assert_close(ops, actual.flatten(), expected.flatten(), slack=25)
    return batch


def dirty_caches(ops, blocks, heads, kind="float16"):
    """A cache for each back end, filled with NaN so that reading an unwritten token shows."""
    kind = str(ops.dtype).removeprefix("torch.") if kind == "float16" else kind
    caches = [
        back_end.allocate_kv_cache(blocks, heads, KvFormat.of(kind, heads.size))
        for back_end in (ops, REFERENCE)
    ]
    for cache in caches:
        cache.data[:256].view(torch.uint8).fill_(255)
    return caches


@pytest.mark.parametrize(("kind", "variant"), ATTENTIONS)
def test_attention_variants_and_cache_types(ops, kind, variant):
    heads, tables = Heads(4, 2, 48, 3, skipped=1), torch.randperm(16, dtype=torch.int32).view(2, 8)
    caches, rope = dirty_caches(ops, 17, heads, kind), Rope(torch.rand(8)).table(200)
    check_attention(ops, heads, [(0, 0, 90), (1, 0, 1)], tables, *caches, rope, 1, variant)
    if "window" in variant:
        # Blocks that have left the window may be freed, so point them at an unwritten one.
        tables[0, :4] = 16
    check_attention(ops, heads, [(0, 90, 1), (1, 1, 1)], tables, *caches, None, 24, variant)


@pytest.mark.parametrize("kind", ["float16", "int8"])
def test_wide_latent_heads_are_shared_among_programs(ops, kind):
    heads, tables = (
        Heads(40, 1, 576, 40, latent=512),
        torch.arange(10, dtype=torch.int32).view(1, 10),
    )
    caches, rope = dirty_caches(ops, 10, heads, kind), Rope(torch.rand(32)).table(200)
    check_attention(ops, heads, [(0, 0, 3)], tables, *caches, rope, 1)
    check_attention(ops, heads, [(0, 3, 1)], tables, *caches, rope, 1)


@pytest.mark.parametrize("rotated", [pytest.param(0, marks=LONG), 0.5, pytest.param(1, marks=LONG)])
@pytest.mark.parametrize("heads", HEADS, ids=str)
@pytest.mark.quick(heads=[HEADS[1], *HEADS[3:]])
def test_attention_over_ragged_batches_split_or_not(ops, heads, rotated):
    rope = Rope(torch.rand(int(heads.size * rotated) // 2)).table(200) if rotated else None
    tables = torch.randperm(3 * 12, dtype=torch.int32).view(3, 12)
    caches = dirty_caches(ops, 36, heads)
    long = 130 if heads.queries_per_kv < 50 else 20
    for runs, num_sms in [
        ([(0, 0, long), (1, 0, 1), (2, 0, 17)], 1),
        ([(1, 1, 1), (0, long, 3), (2, 17, 5)], 24),
        ([(2, 22, 1), (0, long + 3, 1)], 1),
        ([(0, long + 4, 1), (1, 2, 1)], 24),
    ]:
        check_attention(ops, heads, runs, tables, *caches, rope, num_sms)


def test_one_long_context_is_split_however_many_short_ones_there_are(ops):
    heads, tables = Heads(2, 1, 16, 2), torch.arange(41 * 64, dtype=torch.int32).view(41, 64)
    caches = dirty_caches(ops, tables.numel(), heads)
    caches[1].data.normal_()
    caches[0].data.copy_(caches[1].data)
    runs = [(slot, 1000 if slot == 7 else 3, 1) for slot in range(41)]
    (plan,) = check_attention(ops, heads, runs, tables, *caches, None, 4).attention_plans.values()
    assert (plan[:, 5] - plan[:, 4]).max() <= 192


def test_kv_blocks_past_two_to_the_31_elements(ops):
    heads = Heads(2, 1, 64, 2)
    blocks = 2**31 // (16 * 2 * 64) + 2
    caches = dirty_caches(ops, blocks, heads)
    check_attention(
        ops,
        heads,
        [(0, 0, 20)],
        torch.tensor([[blocks - 1, 3]], dtype=torch.int32),
        *caches,
        None,
        1,
    )
