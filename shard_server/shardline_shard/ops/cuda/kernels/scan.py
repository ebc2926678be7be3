"""The recurrence of the gated delta net and of Mamba2.

A state's columns do not depend on each other. So a program keeps a few columns of one head in
registers, and takes them through the rows of one sequence, a token at a time.
"""

import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.launch import await_inputs, launch
from shardline_shard.ops.interface import CONTINUE_STATE, NO_BLOCK, Batch, ScanParams

_STATE_VALUES = 2048  # in one program
_CONTINUE_STATE, _NO_BLOCK = tl.constexpr(CONTINUE_STATE), tl.constexpr(NO_BLOCK)


def scan(qkv: Tensor, gates: Tensor, params: ScanParams, states: Tensor, batch: Batch) -> Tensor:
    rows, block_k = len(qkv), triton.next_power_of_2(params.key_size)
    block_v = min(max(8, _STATE_VALUES // block_k), triton.next_power_of_2(params.value_size))
    out = qkv.new_empty(rows, params.heads * params.value_size)
    launch(
        _scan, (rows, params.heads, triton.cdiv(params.value_size, block_v)), qkv, gates, out,
        states, batch.state_in, batch.state_out, params.decay_rates, params.step_bias, params.skip,
        params.step_limits[0], min(params.step_limits[1], 1e30), GATE_STRIDE=gates.stride(0),
        STATE_STRIDE=states.stride(0), HEADS=params.heads, KEY_HEADS=params.key_heads,
        K=params.key_size, V=params.value_size, BLOCK_K=block_k, BLOCK_V=block_v, num_warps=1,
    )  # fmt: skip
    return out


@triton.jit
def _scan(
    qkv: tl.tensor, gates: tl.tensor, out: tl.tensor, states: tl.tensor, state_in: tl.tensor,
    state_out: tl.tensor, decay_rates: tl.tensor, step_bias: tl.tensor, skip: tl.tensor,
    min_step: tl.tensor, max_step: tl.tensor, GATE_STRIDE: tl.constexpr,
    STATE_STRIDE: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr,
    V: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Only the programs of a sequence's first row have work to do."""
    await_inputs(PDL)
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    source = tl.load(state_in + row).to(tl.int64)
    if source == _CONTINUE_STATE:
        return
    k, v = tl.arange(0, BLOCK_K), tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    cells, inside = (head * K + k[:, None]) * V + v[None, :], (k < K)[:, None] & (v < V)[None, :]
    state = tl.load(states + source * STATE_STRIDE + cells, inside & (source >= 0), 0.0)
    tl.debug_barrier()  # warps may share an element, so all read before any writes
    rate, bias = tl.load(decay_rates + head), tl.load(step_bias + head)
    key_columns = head // (HEADS // KEY_HEADS) * K + k
    goes_on = row >= 0
    while goes_on:
        x = qkv + row * (2 * KEY_HEADS * K + HEADS * V)
        query = tl.load(x + key_columns, k < K, 0.0).to(tl.float32)
        key = tl.load(x + KEY_HEADS * K + key_columns, k < K, 0.0).to(tl.float32)
        value = tl.load(x + 2 * KEY_HEADS * K + head * V + v, v < V, 0.0).to(tl.float32)
        gate = gates + row * GATE_STRIDE + head
        a = tl.load(gate + (HEADS if skip is None else 0)).to(tl.float32) + bias
        step = tl.minimum(tl.maximum(_softplus(a), min_step), max_step)
        state *= tl.exp(rate * step)
        if skip is None:
            query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * K)
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
            beta = tl.sigmoid(tl.load(gate).to(tl.float32))
            update = beta * (value - tl.sum(state * key[:, None], 0))
        else:
            update = step * value
        state += key[:, None] * update[None, :]
        result = tl.sum(state * query[:, None], 0)
        if skip is not None:
            result += tl.load(skip + head) * value
        tl.store(out + (row * HEADS + head) * V + v, result, v < V)
        destination = tl.load(state_out + row).to(tl.int64)
        if destination != _NO_BLOCK:
            tl.store(states + destination * STATE_STRIDE + cells, state, inside)
        row += 1
        goes_on = tl.load(state_in + row, row < tl.num_programs(0), 0) == _CONTINUE_STATE


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Most steps are tiny, and adding 1 would round them away."""
    small = tl.exp(-tl.abs(x))
    tail = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.maximum(x, 0.0) + tail
