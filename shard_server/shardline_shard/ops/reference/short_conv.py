"""The short convolution of the recurrent layers, in plain torch."""

import torch
from torch import Tensor

from shardline_shard.ops.interface import CONTINUE_STATE, NO_BLOCK, ZERO_STATE, Batch, ConvParams


def short_conv(x: Tensor, params: ConvParams, states: Tensor, batch: Batch) -> Tensor:
    """Implements `Ops.short_conv`. It reads the batch on the host, so no CUDA graph can hold it."""
    assert batch.state_in is not None and batch.state_out is not None
    state_length, parts = len(params.weight) - 1, x.float().split(params.weight.shape[1], dim=1)
    inputs = parts[0] * parts[2] if params.gated else parts[0]
    state_in = batch.state_in.tolist()
    # A run is a row that starts from a block or from zeros, and the rows that continue it.
    starts = [row for row, block in enumerate(state_in) if block != CONTINUE_STATE]

    # Each row's window is the state before the row, followed by the row's own input.
    run_windows = []
    for start, end in zip(starts, [*starts[1:], len(x)], strict=True):
        block = state_in[start]
        state = torch.zeros_like(states[0]) if block == ZERO_STATE else states[block]
        run_windows.append(torch.cat([state, inputs[start:end]]).unfold(0, state_length + 1, 1))
    windows = torch.cat(run_windows).transpose(1, 2)  # [rows, kernel size, channels]

    writes = batch.state_out != NO_BLOCK
    states[batch.state_out[writes].long()] = windows[writes, 1:]

    # Summed tap by tap, because a torch reduction chooses its order by the tensor's shape.
    y = torch.zeros_like(inputs)
    for tap, weight in enumerate(params.weight):
        y += windows[:, tap] * weight
    y = y if params.bias is None else y + params.bias
    return parts[1] * y if params.gated else torch.nn.functional.silu(y)
