"""The recurrence of the gated delta net and of Mamba2, in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline_shard.ops.interface import CONTINUE_STATE, NO_BLOCK, ZERO_STATE, Batch, ScanParams


def scan(qkv: Tensor, gates: Tensor, params: ScanParams, states: Tensor, batch: Batch) -> Tensor:
    """Implements `Ops.scan`. It reads the batch on the host, so no CUDA graph can hold it."""
    assert batch.state_in is not None and batch.state_out is not None
    heads, key_width, gates = params.heads, params.key_heads * params.key_size, gates.float()
    queries, keys = (
        x.unflatten(1, (params.key_heads, 1, -1)).repeat_interleave(heads // params.key_heads, 1)
        for x in qkv[:, : 2 * key_width].float().chunk(2, 1)
    )
    values = qkv[:, 2 * key_width :].float().unflatten(1, (heads, 1, -1))
    steps = F.softplus(gates[:, -heads:] + params.step_bias).clamp(*params.step_limits)
    decays, writes = (steps * params.decay_rates).exp()[..., None, None], steps[..., None, None]
    if params.skip is None:
        queries, keys = (x * (x.square().sum(3, True) + 1e-6).rsqrt() for x in (queries, keys))
        queries, writes = queries * params.key_size**-0.5, gates[:, :heads, None, None].sigmoid()

    out, state = torch.empty_like(values), torch.zeros_like(states[0])
    blocks = zip(batch.state_in.tolist(), batch.state_out.tolist(), strict=True)
    for row, (source, destination) in enumerate(blocks):
        if source != CONTINUE_STATE:
            state = torch.zeros_like(state) if source == ZERO_STATE else states[source]
        state = state * decays[row]
        update = values[row] - keys[row] @ state if params.skip is None else values[row]
        state += keys[row].mT * (update * writes[row])
        out[row] = queries[row] @ state
        if destination != NO_BLOCK:
            states[destination] = state
    return (out if params.skip is None else out + values * params.skip[:, None, None]).flatten(1)
