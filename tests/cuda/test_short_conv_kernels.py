"""The gated short convolution, in Triton and in plain torch, against torch's conv1d."""

import pytest
import torch
import torch.nn.functional as F

from shardline_shard.ops.cuda import CudaOps
from shardline_shard.ops.cuda.kernels.launch import traced
from shardline_shard.ops.interface import CONTINUE_STATE, NO_BLOCK, ZERO_STATE, Batch, ConvParams
from shardline_shard.ops.reference import ReferenceOps


@pytest.fixture(params=["triton", "fallback", "reference"])
def back_end(request, ops):
    if request.param == "fallback":
        ops.fallbacks.add("short_conv")
    return ReferenceOps(ops.device) if request.param == "reference" else ops


class Conv:
    """A random layer. Its states start as NaN, so a read of an unwritten block shows."""

    def __init__(self, ops, taps, channels, bias=True, blocks=8):
        self.ops, self.taps, self.channels = ops, taps, channels
        weight = torch.randn(taps, channels, device=ops.device)
        self.params = ConvParams(weight, torch.randn_like(weight[0]) if bias else None)
        self.states = ops.allocate_state(blocks, (taps - 1, channels))
        self.states[:8] = torch.nan

    def inputs(self, rows):
        return torch.randn(rows, 3 * self.channels).to(self.ops.device, self.ops.dtype)

    def step(self, *runs):
        """A run is (inputs, block to start from, {row of the run: block to write})."""
        state_in, state_out = [], []
        for x, start, writes in runs:
            state_in += [start] + [CONTINUE_STATE] * (len(x) - 1)
            state_out += [writes.get(row, NO_BLOCK) for row in range(len(x))]
        state_in, state_out = (
            torch.tensor(blocks, dtype=torch.int32, device=self.ops.device)
            for blocks in (state_in, state_out)
        )
        unused = torch.zeros_like(state_in)
        batch = Batch(unused, unused, unused, state_in=state_in, state_out=state_out)
        inputs = [x for x, _, _ in runs]
        y = self.ops.short_conv(torch.cat(inputs), self.params, self.states, batch)
        assert y.dtype == self.ops.dtype
        return y.split([len(x) for x in inputs])

    def check(self, y, x, block=None):
        """`y` must be the output for the whole sequence `x`, and `block` the state after it."""
        in_gate, out_gate, u = x.float().cpu().chunk(3, dim=1)
        gated = F.pad((in_gate * u).T, (self.taps - 1, 0))
        bias = None if self.params.bias is None else self.params.bias.cpu()
        expected = F.conv1d(gated, self.params.weight.cpu().T[:, None], bias, groups=self.channels)
        tolerance = max(1e-5, torch.finfo(y.dtype).eps)
        torch.testing.assert_close(
            y.float().cpu(), out_gate * expected.T, rtol=tolerance, atol=1e-4
        )
        if block is not None:
            assert torch.equal(self.states[block].cpu(), gated.T[1 - self.taps :])


@pytest.mark.parametrize(
    ("taps", "channels", "bias"), [(2, 1, True), (3, 1031, False), (4, 64, True), (8, 21, True)]
)
def test_ragged_sequences_agree_with_conv1d(back_end, taps, channels, bias):
    conv = Conv(back_end, taps, channels, bias)
    long, single, short = (conv.inputs(rows) for rows in (9, 1, 2))
    outputs = conv.step(
        (long, ZERO_STATE, {8: 5}), (single, ZERO_STATE, {0: 0}), (short, ZERO_STATE, {1: 2})
    )
    for y, x, block in zip(outputs, (long, single, short), (5, 0, 2), strict=True):
        conv.check(y, x, block)
    assert conv.states[[1, 3, 4, 6, 7]].isnan().all()


@pytest.mark.parametrize("taps", [2, 3, 8])
def test_chunks_that_update_their_state_in_place_give_the_same_bits(back_end, taps):
    conv = Conv(back_end, taps, 20)
    x = conv.inputs(14)
    (whole,) = conv.step((x, ZERO_STATE, {}))
    outputs, start = [], ZERO_STATE
    for chunk in x.split([1, 2, 1, 9, 1]):
        outputs += conv.step((chunk, start, {len(chunk) - 1: 3}))
        start = 3
    assert torch.equal(torch.cat(outputs), whole)
    conv.check(whole, x, 3)


def test_any_row_can_write_a_snapshot_even_over_the_state_that_its_run_reads(back_end):
    conv = Conv(back_end, 4, 20)
    x = conv.inputs(8)
    (head,) = conv.step((x[:4], ZERO_STATE, {3: 1}))
    (tail,) = conv.step((x[4:], 1, {0: 1, 1: 6, 3: 2}))
    for length, block in [(5, 1), (6, 6), (8, 2)]:
        conv.check(torch.cat([head, tail])[:length], x[:length], block)


def test_sequences_share_a_snapshot_and_padding_rows_write_nothing(back_end):
    conv = Conv(back_end, 3, 20)
    prefix, first, second = (conv.inputs(rows) for rows in (3, 2, 1))
    (head,) = conv.step((prefix, ZERO_STATE, {2: 0}))
    padding = (conv.inputs(1) * torch.nan, ZERO_STATE, {})
    _, one, _, other = conv.step(padding, (first, 0, {1: 1}), padding, (second, 0, {0: 2}))
    conv.check(head, prefix, 0)
    conv.check(torch.cat([head, one]), torch.cat([prefix, first]), 1)
    conv.check(torch.cat([head, other]), torch.cat([prefix, second]), 2)
    assert conv.states[3:].isnan().all()


def test_states_past_two_to_the_31_elements(ops):
    last = 2**31 // (2 * 64) + 1
    conv = Conv(ops, 3, 64, blocks=last + 1)
    x = conv.inputs(3)
    outputs = conv.step((x[:2], ZERO_STATE, {1: last})) + conv.step((x[2:], last, {0: last}))
    conv.check(torch.cat(outputs), x, last)


def test_the_kernels_read_nothing_back_so_a_graph_can_capture_them():
    """Tensors on the meta device have no values, so any read on the host raises."""
    conv = Conv(CudaOps(torch.device("meta"), torch.bfloat16), 3, 2048)
    traced.clear()
    conv.step((conv.inputs(4), 1, {3: 1}))
    assert [call.kernel.__name__ for call in traced] == ["_short_conv", "_store_states"]
