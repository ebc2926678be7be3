"""The recurrence of the delta net and of Mamba2 on the CPU, against the reference back end."""

import pytest
import torch

from shardline_shard.ops.cpu import CpuOps
from shardline_shard.ops.reference import ReferenceOps
from support.scans import KINDS, in_chunks, random_scan

LENGTHS = [70, 37, 1, 2]


@pytest.mark.parametrize("sizes", [(4, 2, 24, 40), (3, 3, 128, 128), (5, 1, 7, 3)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_agrees_with_the_reference_and_chunks_and_threads_change_no_bit(cpu, kind, sizes):
    params, sequences = random_scan(kind, LENGTHS, *sizes)
    whole = in_chunks(cpu, params, sequences, 70)
    expected = in_chunks(ReferenceOps(), params, sequences, 9)
    torch.testing.assert_close(whole, expected, atol=1e-4, rtol=1e-4)
    for threads, chunk in (1, 1), (5, 16):
        ops = CpuOps(threads, cpu.name.removeprefix("cpu/"))
        assert torch.equal(in_chunks(ops, params, sequences, chunk), whole)


@pytest.mark.parametrize("kind", KINDS)
def test_a_sequence_that_overflows_spoils_no_other(cpu, kind):
    params, sequences = random_scan(kind, [20, 20])
    clean = in_chunks(cpu, params, sequences, 8)
    sequences[0][3] = torch.inf
    spoiled = in_chunks(cpu, params, sequences, 8)
    assert not spoiled[19].isfinite().any() and torch.equal(spoiled[20:], clean[20:])
