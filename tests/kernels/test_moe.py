"""The CPU's MoE kernel, against the reference back end."""

import pytest
import torch

from shardline_shard.ops.reference import ReferenceOps
from support.cases import MOE_CASES, moe


def run(ops, name, x):
    return ops.record(moe(ops, name), x)(len(x)).clone()


@pytest.mark.parametrize("name", MOE_CASES)
def test_agrees_with_the_reference_and_the_batch_changes_no_bit(cpu, name):
    x = torch.randn(150, 96, generator=torch.Generator().manual_seed(1))
    ours, expected = run(cpu, name, x), run(ReferenceOps(), name, x)
    assert ((ours - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.05
    for rows in (1, 7):
        assert torch.equal(run(cpu, name, x[-rows:].clone()), ours[-rows:])


def test_a_nan_spoils_only_its_row(cpu):
    x = torch.randn(3, 96)
    x[1, 5] = torch.nan
    assert run(cpu, "float", x).isnan().all(1).tolist() == [False, True, False]
