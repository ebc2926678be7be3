"""Attention within segments: the CPU's against the reference, and that against torch's."""

import pytest
import torch

from shardline_shard.ops.cpu import CpuOps
from shardline_shard.ops.interface import Heads
from shardline_shard.ops.reference import ReferenceOps
from support.attention_cases import FULL_HEADS, full_attention, rope_and_bias
from support.shards import INSTRUCTION_SETS

LENGTHS = [1, 131, 2, 261, 64, 17, 257, 40]
REFERENCE = ReferenceOps()
in_floats_and_int16 = pytest.mark.parametrize("exact", [True, False])
# This kernel never uses AMX, and the emulation is slow and adds nothing to real AVX-512.
_SKIPPED = ("amx", "emulated") if "avx512" in INSTRUCTION_SETS else "amx"


@pytest.fixture(params=[s for s in INSTRUCTION_SETS if not s.endswith(_SKIPPED)], scope="module")
def cpu(request):
    return CpuOps(threads=3, isa=request.param)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_close(actual, expected, exact):
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < (1e-5 if exact else 1e-3) and errors.mean() < 4e-4


def test_the_reference_agrees_with_torch():
    heads = Heads(4, 2, 24, 2)
    qkv, (_, bias) = torch.randn(55, heads.qkv_width), rope_and_bias(heads, 55)
    q, k, v = qkv[5:].view(50, 8, 24).transpose(0, 1).split([4, 2, 2])
    entries = [[20 + max(-20, min(20, key - query)) for key in range(50)] for query in range(50)]
    truth = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, bias[:, torch.tensor(entries)], enable_gqa=True
    )
    ours = full_attention(REFERENCE, qkv, heads, [5, 50], bias=bias)[5:]
    torch.testing.assert_close(ours, truth.transpose(0, 1).flatten(1))


@in_floats_and_int16
@pytest.mark.parametrize("heads", FULL_HEADS, ids=str)
def test_agrees_with_the_reference(cpu, heads, exact):
    qkv = torch.randn(sum(LENGTHS), heads.qkv_width)
    for extras in (), rope_and_bias(heads, len(qkv)):
        assert_close(
            full_attention(cpu, qkv, heads, LENGTHS, *extras, exact=exact),
            full_attention(REFERENCE, qkv, heads, LENGTHS, *extras),
            exact,
        )


@in_floats_and_int16
def test_neither_the_batch_nor_the_threads_change_a_bit(cpu, exact):
    heads, one_thread = FULL_HEADS[2], CpuOps(1, cpu.name.removeprefix("cpu/"))
    qkv = torch.randn(sum(LENGTHS), heads.qkv_width)
    _, bias = rope_and_bias(heads, 0)
    alone = [
        full_attention(one_thread, part, heads, [len(part)], None, bias, exact)
        for part in qkv.split(LENGTHS)
    ]
    assert torch.equal(
        full_attention(cpu, qkv, heads, LENGTHS, None, bias, exact), torch.cat(alone)
    )


@in_floats_and_int16
@pytest.mark.parametrize("column", [0, 8, 16], ids=["query", "key", "value"])
def test_a_nan_shows_and_stays_in_its_segment(cpu, column, exact):
    qkv = torch.randn(90, 24)
    qkv[5, column] = torch.nan
    out = full_attention(cpu, qkv, Heads(1, 1, 8, 1), [3, 80, 7], exact=exact)
    assert out[5].isnan().any() and out[:3].isfinite().all() and out[83:].isfinite().all()


@pytest.mark.parametrize("size", [-1e15, 1, 0])
def test_int16_sums_do_not_overflow_with_equal_values(cpu, size):
    heads = FULL_HEADS[1]
    qkv = torch.full((130, heads.qkv_width), float(size))
    out = full_attention(cpu, qkv, heads, [129, 1], exact=False)
    torch.testing.assert_close(out, torch.full_like(out, size), atol=1e-25, rtol=3e-4)


def test_int16_keeps_the_many_small_weights_beside_a_sink(cpu):
    """Each is under 2^-16 of the sink's, and together they are the whole result."""
    qkv = torch.tensor([1.0, 0, 1]).repeat(700, 1)
    qkv[0] = torch.tensor([1, 12, 0])
    ours, truth = (
        full_attention(ops, qkv, Heads(1, 1, 1, 1), [700], exact=False) for ops in (cpu, REFERENCE)
    )
    # Only the keys in the sink's own block are lost.
    torch.testing.assert_close(ours, truth, atol=0, rtol=64 / 700)


@pytest.mark.full
@in_floats_and_int16
def test_a_segment_of_17000_rows(exact):
    heads = Heads(1, 1, 72, 1)
    qkv = torch.randn(17001, heads.qkv_width)
    assert_close(
        full_attention(CpuOps(2), qkv, heads, [1, 17000], exact=exact),
        full_attention(REFERENCE, qkv, heads, [1, 17000]),
        exact,
    )
