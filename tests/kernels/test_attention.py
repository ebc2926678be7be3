import pytest
import torch

from shardline_shard.ops.interface import Batch, KvFormat
from shardline_shard.ops.reference import ReferenceOps
from support.cases import ATTENTIONS, HEADS, attention_variants

LENGTHS = [300, 1, 17, 130]


def attend(ops, heads, dtype, inputs, chunk, variant="plain"):
    """Feeds all sequences together, `chunk` tokens of each at a time, into a dirty cache."""
    tables = torch.randperm(4 * 19, dtype=torch.int32).view(4, 19)
    attention = attention_variants(heads)[variant]
    pages = ops.kv_pages(4 * 19 + 1, heads, KvFormat.of(dtype, heads.size))
    pages.data.view(torch.uint8).fill_(255)  # NaN
    buffer, places = (
        torch.zeros(sum(LENGTHS), inputs[0].shape[1]),
        torch.zeros(2, sum(LENGTHS), dtype=torch.int32),
    )
    replay = ops.record(
        lambda qkv, seats, positions: ops.attention(
            qkv, attention, pages, Batch(positions, seats, tables)
        ),
        buffer,
        *places,
    )
    out = [torch.zeros(length, heads.query * heads.size) for length in LENGTHS]
    for start in range(0, max(LENGTHS), chunk):
        rows = [(s, p) for s, n in enumerate(LENGTHS) for p in range(start, min(n, start + chunk))]
        if attention.window:  # as the router does, take away what has left the window
            tables[:, : max(0, start + 1 - attention.window) // 16] = 4 * 19
        places[:, : len(rows)] = torch.tensor(rows).T
        buffer[: len(rows)] = torch.stack([inputs[s][p] for s, p in rows])
        for (seat, position), row in zip(rows, replay(len(rows)), strict=True):
            out[seat][position] = row
    return torch.cat(out)


def random_inputs(heads):
    torch.manual_seed(0)
    return [
        2 * torch.randn(length, (heads.query + 2 * heads.kv) * heads.size) for length in LENGTHS
    ]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_agrees_with_the_reference_and_chunking_changes_no_bit(cpu, heads, dtype):
    inputs = random_inputs(heads)
    whole = attend(cpu, heads, dtype, inputs, 300)
    torch.testing.assert_close(
        whole, attend(ReferenceOps(), heads, dtype, inputs, 300), atol=1e-4, rtol=1e-4
    )
    for chunk in (1, 37):
        assert torch.equal(attend(cpu, heads, dtype, inputs, chunk), whole)


@pytest.mark.parametrize(("dtype", "variant"), ATTENTIONS)
@pytest.mark.parametrize("heads", HEADS[:3], ids=str)
def test_variants_and_cache_types(cpu, heads, dtype, variant):
    inputs = random_inputs(heads)
    whole, truth = (
        attend(ops, heads, dtype, inputs, 300, variant) for ops in (cpu, ReferenceOps())
    )
    assert (whole - truth).norm() < 1e-3 * truth.norm()  # a last bit may change a rare code
    for chunk in (1, 37):
        assert torch.equal(attend(cpu, heads, dtype, inputs, chunk, variant), whole)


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
