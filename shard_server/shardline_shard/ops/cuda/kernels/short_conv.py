"""The short convolution of the recurrent layers, with all rows in parallel.

A row may overwrite the state that other rows of its sequence still have to read. So the first
kernel leaves the new states in a scratch buffer, and the second copies them to their blocks.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.launch import launch
from shardline_shard.ops.interface import CONTINUE_STATE, NO_BLOCK, Batch, ConvParams

_BLOCK_C = 1024  # channels per program
_CONTINUE_STATE, _NO_BLOCK = tl.constexpr(CONTINUE_STATE), tl.constexpr(NO_BLOCK)


def short_conv(x: Tensor, params: ConvParams, states: Tensor, batch: Batch) -> Tensor:
    rows, (taps, channels) = len(x), params.weight.shape
    out = x.new_empty(rows, channels)
    new_states = x.new_empty(rows, taps - 1, channels, dtype=torch.float32)
    block_c = min(_BLOCK_C, triton.next_power_of_2(channels))
    grid = (rows, triton.cdiv(channels, block_c))
    sizes: dict[str, Any] = {"TAPS": taps, "CHANNELS": channels, "BLOCK_C": block_c}
    launch(
        _short_conv, grid, x, params.weight, params.bias, states, states.stride(0),
        batch.state_in, batch.state_out, new_states, out, STRIDE=x.stride(0),
        GATED=params.gated, **sizes,
    )  # fmt: skip
    launch(_store_states, grid, new_states, states, states.stride(0), batch.state_out, **sizes)
    return out


@triton.jit
def _short_conv(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, states: tl.tensor, state_stride: tl.tensor,
    state_in: tl.tensor, state_out: tl.tensor, new_states: tl.tensor, out: tl.tensor,
    STRIDE: tl.constexpr, GATED: tl.constexpr, TAPS: tl.constexpr, CHANNELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    inside = channel < CHANNELS

    # Walks back to the row that starts from a block or from zeros, but no further than the
    # convolution reaches.
    first_row, block = row, tl.load(state_in + row)
    for _ in tl.static_range(TAPS - 1):
        first_row -= ((block == _CONTINUE_STATE) & (first_row > 0)).to(tl.int64)
        block = tl.load(state_in + first_row)
    state = states + block.to(tl.int64) * state_stride + channel
    writes = tl.load(state_out + row) != _NO_BLOCK

    total = tl.zeros([BLOCK_C], tl.float32)
    for tap in tl.static_range(TAPS):
        # A tap reads a row of this step or, before `first_row`, the stored state.
        source_row = row - (TAPS - 1 - tap)
        in_step = source_row >= first_row
        source = x + source_row * STRIDE + channel
        value = tl.load(source, inside & in_step, 0.0).to(tl.float32)
        if GATED:
            value *= tl.load(source + 2 * CHANNELS, inside & in_step, 0.0).to(tl.float32)
        in_state = (source_row < first_row) & (block >= 0)
        stored = tl.load(state + (tap + row - first_row) * CHANNELS, inside & in_state, 0.0)
        value = tl.where(in_step, value, stored)
        total += value * tl.load(weight + tap * CHANNELS + channel, inside, 0.0)
        if tap > 0:
            new_state = new_states + (row * (TAPS - 1) + tap - 1) * CHANNELS + channel
            tl.store(new_state, value, inside & writes)
    if bias is not None:
        total += tl.load(bias + channel, inside, 0.0)
    if GATED:
        out_gate = tl.load(x + row * STRIDE + CHANNELS + channel, inside, 0.0).to(tl.float32)
    else:
        out_gate = tl.sigmoid(total)
    tl.store(out + row * CHANNELS + channel, out_gate * total, inside)


@triton.jit
def _store_states(
    new_states: tl.tensor, states: tl.tensor, state_stride: tl.tensor, state_out: tl.tensor,
    TAPS: tl.constexpr, CHANNELS: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    block = tl.load(state_out + row).to(tl.int64)
    if block == _NO_BLOCK:
        return
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    inside = channel < CHANNELS
    for tap in tl.static_range(TAPS - 1):
        value = tl.load(new_states + (row * (TAPS - 1) + tap) * CHANNELS + channel, inside, 0.0)
        tl.store(states + block * state_stride + tap * CHANNELS + channel, value, inside)
