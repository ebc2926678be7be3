import pytest
import torch

from shardline_shard.ops.interface import Batch
from shardline_shard.ops.reference import ReferenceOps
from support.cases import HEADS

LENGTHS = [300, 1, 17, 130]


def attend(ops, heads, dtype, inputs, chunk):
    """Feeds all sequences together, `chunk` tokens of each at a time, into a dirty cache."""
    tables = torch.randperm(4 * 19, dtype=torch.int32).view(4, 19)
    pages = ops.kv_pages(4 * 19, heads, dtype).fill_(torch.nan)
    buffer, places = (
        torch.zeros(sum(LENGTHS), inputs[0].shape[1]),
        torch.zeros(2, sum(LENGTHS), dtype=torch.int32),
    )
    replay = ops.record(
        lambda qkv, seats, positions: ops.attention(
            qkv, heads, 0.2, pages, Batch(positions, seats, tables)
        ),
        buffer,
        *places,
    )
    out = [torch.zeros(length, heads.query * heads.size) for length in LENGTHS]
    for start in range(0, max(LENGTHS), chunk):
        rows = [(s, p) for s, n in enumerate(LENGTHS) for p in range(start, min(n, start + chunk))]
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_agrees_with_the_reference_and_chunking_changes_no_bit(cpu, heads, dtype):
    inputs = random_inputs(heads)
    whole = attend(cpu, heads, dtype, inputs, 300)
    torch.testing.assert_close(
        whole, attend(ReferenceOps(), heads, dtype, inputs, 300), atol=1e-4, rtol=1e-4
    )
    for chunk in (1, 37):
        assert torch.equal(attend(cpu, heads, dtype, inputs, chunk), whole)


def test_the_reference_agrees_with_torch():
    heads = HEADS[0]
    inputs = random_inputs(heads)
    q, k, v = inputs[0].view(300, 10, 64).transpose(0, 1).split([6, 2, 2])
    truth = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=0.2, enable_gqa=True
    )
    ours = attend(ReferenceOps(), heads, torch.float32, inputs, 50)[:300]
    torch.testing.assert_close(ours, truth.transpose(0, 1).flatten(1), atol=1e-4, rtol=1e-4)


def test_values_past_half_precision_saturate(cpu):
    inputs = [x * 0 + 1e6 for x in random_inputs(HEADS[1])]
    torch.testing.assert_close(
        attend(cpu, HEADS[1], torch.float16, inputs, 300).unique().mean(), torch.tensor(65504.0)
    )
