"""The Triton kernels of the delta net, Mamba2 and latent attention's matmuls."""

import pytest
import torch

from shardline_shard.ops.cuda.trial import TOLERANCE, row_error
from shardline_shard.ops.reference import ReferenceOps
from support.scans import KINDS, in_chunks, random_scan

LENGTHS = [7, 5, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_the_scan_agrees_with_the_reference_and_chunks_change_no_bit(ops, kind):
    params, sequences = random_scan(kind, LENGTHS, 2, 1, 130, 12, ops.device)
    whole = in_chunks(ops, params, sequences, 7)
    expected = in_chunks(ReferenceOps(), *random_scan(kind, LENGTHS, 2, 1, 130, 12), 7)
    assert row_error(whole, expected) < TOLERANCE
    assert torch.equal(in_chunks(ops, params, sequences, 3), whole)


@pytest.mark.parametrize(("kept", "appended"), [(0, 0), (16, 150)])
def test_a_matmul_for_each_head(ops, kept, appended):
    torch.manual_seed(0)
    tensors = [torch.randn(35, 3 * (kept + 80)), torch.randn(3, 70, 80), torch.randn(35, appended)]
    x, weights, tail = (tensor.to(ops.device, ops.dtype) for tensor in tensors)
    actual = ops.head_linear(x, ops.head_matrices(weights), kept, tail if appended else None)
    expected = ReferenceOps().head_linear(*tensors[:2], kept, tensors[2])
    assert row_error(actual.float().cpu(), expected) < TOLERANCE
