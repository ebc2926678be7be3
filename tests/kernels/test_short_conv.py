"""LFM2's gated short convolution, against torch's conv1d."""

import os
from pathlib import Path

import pytest
import torch

from shardline_shard.ops.cpu import CpuOps
from shardline_shard.ops.interface import CONTINUE_STATE, NO_BLOCK, ZERO_STATE, Batch, ConvParams

LENGTHS = [150, 1, 2, 37]


def random_params(kernel_size, channels, bias=True):
    torch.manual_seed(0)
    return ConvParams(torch.randn(kernel_size, channels), torch.randn(channels) if bias else None)


def dirty_states(ops, params, blocks):
    kernel_size, channels = params.weight.shape
    return ops.allocate_state(blocks, (kernel_size - 1, channels)).fill_(torch.nan)


def conv1d(x, params):
    """One whole sequence, in float64."""
    b, c, u = x.double().chunk(3, dim=1)
    kernel_size, channels = params.weight.shape
    padded = torch.nn.functional.pad((b * u).T, (kernel_size - 1, 0))
    bias = None if params.bias is None else params.bias.double()
    out = torch.nn.functional.conv1d(
        padded, params.weight.T[:, None].double(), bias, groups=channels
    )
    return (c * out.T).float()


def step(ops, params, states, x, state_in, state_out):
    state_in, state_out = torch.tensor([state_in, state_out], dtype=torch.int32)
    unused = torch.zeros_like(state_in)
    batch = Batch(unused, unused, unused, state_in=state_in, state_out=state_out)
    return ops.record(lambda x: ops.short_conv(x, params, states, batch), x)(len(x)).clone()


def in_chunks(ops, params, sequences, chunk):
    """Runs all sequences together, `chunk` tokens of each a step. Sequence i updates block i."""
    states, outs = dirty_states(ops, params, len(sequences)), [[] for _ in sequences]
    for start in range(0, max(map(len, sequences)), chunk):
        chunks = {i: x[start : start + chunk] for i, x in enumerate(sequences) if start < len(x)}
        state_in, state_out = [], []
        for block, x in chunks.items():
            state_in += [block if start else ZERO_STATE] + [CONTINUE_STATE] * (len(x) - 1)
            state_out += [NO_BLOCK] * (len(x) - 1) + [block]
        out = step(ops, params, states, torch.cat([*chunks.values()]), state_in, state_out)
        for block, rows in zip(chunks, out.split([*map(len, chunks.values())]), strict=True):
            outs[block].append(rows)
    return [torch.cat(out) for out in outs]


@pytest.mark.parametrize(
    ("kernel_size", "channels", "bias"),
    [(2, 1, True), (3, 1024, False), (3, 67, True), (4, 16, False), (8, 203, True), (21, 5, True)],
)
def test_agrees_with_conv1d_and_chunks_batch_and_threads_change_no_bit(
    cpu, kernel_size, channels, bias
):
    params = random_params(kernel_size, channels, bias)
    sequences = [torch.randn(length, 3 * channels) for length in LENGTHS]
    whole = in_chunks(cpu, params, sequences, max(LENGTHS))
    torch.testing.assert_close(whole, [conv1d(x, params) for x in sequences], atol=2e-5, rtol=1e-5)
    for chunk in (1, 2, 13):
        assert all(map(torch.equal, in_chunks(cpu, params, sequences, chunk), whole))
    single = CpuOps(threads=1, isa=cpu.name.removeprefix("cpu/"))
    assert torch.equal(in_chunks(single, params, sequences[-1:], 20)[0], whole[-1])


def test_any_row_can_write_a_state_that_a_later_step_resumes_from(cpu):
    params, x = random_params(4, 70), torch.randn(9, 210)
    states = dirty_states(cpu, params, 10)
    whole = step(cpu, params, states, x, [ZERO_STATE] + [CONTINUE_STATE] * 8, list(range(9)))
    inputs = torch.nn.functional.pad(x[:, :70] * x[:, 140:], (0, 0, 2, 0))
    expected = inputs.unfold(0, 3, 1).transpose(1, 2)
    assert torch.equal(states[:9], expected) and states[9].isnan().all()

    # Each row is now a sequence that resumes after the row before it, and writes nothing.
    assert torch.equal(step(cpu, params, states, x[1:], list(range(8)), [NO_BLOCK] * 8), whole[1:])
    assert torch.equal(states[:9], expected)


def test_a_nan_spoils_only_its_sequence(cpu):
    params, x = random_params(3, 20), torch.randn(4, 60)
    x[0] = torch.nan
    states = dirty_states(cpu, params, 1)
    out = step(cpu, params, states, x, [ZERO_STATE, CONTINUE_STATE] * 2, [NO_BLOCK] * 4)
    assert out.isnan().any(1).tolist() == [True, True, False, False]


def test_the_profile_counts_weights_states_and_multiply_adds(cpu):
    params, x = random_params(3, 32), torch.randn(2, 96)
    with cpu.profile() as costs:
        step(cpu, params, dirty_states(cpu, params, 2), x, [0, CONTINUE_STATE], [NO_BLOCK, 1])
    cost = costs["short_conv"]
    assert (cost.bytes, cost.floats) == (4 * 32 * (3 + 2 * 2), 2 * 32 * 3) and cost.seconds > 0


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux's /proc")
def test_states_take_memory_only_when_written(cpu):
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident_bytes()
    states = cpu.allocate_state(1 << 16, (2, 2048))
    states[0] = 1
    assert states.nbytes == 1 << 30 and resident_bytes() - before < 32 << 20
