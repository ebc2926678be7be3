"""Flash attention within segments, with no causal mask and no cache.

A program takes consecutive rows of one head, and goes through each segment that has some of them.
Blocks of keys count from their segment's first row, so no other segment can change a row's result.
"""

import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.attention import LOG2_E, no_keys
from shardline_shard.ops.cuda.kernels.launch import await_inputs, launch
from shardline_shard.ops.interface import Heads


def full_attention(
    qkv: Tensor, heads: Heads, scale: float, segments: Tensor, bias: Tensor | None
) -> Tensor:
    out = qkv.new_empty(len(qkv), heads.query * heads.size)
    width = max(16, triton.next_power_of_2(heads.size))
    block = min(64, max(16, 64 * 128 // width))
    launch(
        _full_attention, (triton.cdiv(len(qkv), block), heads.query), out, qkv, segments, bias,
        len(qkv), scale, REACH=0 if bias is None else bias.shape[1] // 2, STRIDE=qkv.stride(0),
        Q_HEADS=heads.query, KV_HEADS=heads.kv, HEAD_SIZE=heads.size, GROUP=heads.queries_per_kv,
        SKIPPED=heads.skipped, BLOCK_M=block, BLOCK_N=block, BLOCK_D=width, num_stages=2,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["segments", "rows"])
def _full_attention(
    out: tl.tensor, qkv: tl.tensor, segments: tl.tensor, bias: tl.tensor, rows: tl.tensor,
    scale: tl.tensor, REACH: tl.constexpr, STRIDE: tl.constexpr, Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, GROUP: tl.constexpr, SKIPPED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    next_row, head = tl.program_id(0) * BLOCK_M, tl.program_id(1)
    m, d = next_row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    stop, row = tl.minimum(next_row + BLOCK_M, rows), m.to(tl.int64)[:, None]
    q = tl.load(qkv + row * STRIDE + head * HEAD_SIZE + d, (row < rows) & (d < HEAD_SIZE), 0.0)
    keys = qkv + (Q_HEADS + (head + SKIPPED) // GROUP) * HEAD_SIZE + d
    while next_row < stop:
        first = tl.load(segments + 2 * next_row)
        end = tl.minimum(tl.maximum(tl.load(segments + 2 * next_row + 1), next_row + 1), rows)
        running_max, exp_sum, acc = no_keys(BLOCK_M, BLOCK_D)
        for base in range(first, end, BLOCK_N):
            n = base + tl.arange(0, BLOCK_N)
            at, mask = keys + n.to(tl.int64)[:, None] * STRIDE, (n < end)[:, None] & (d < HEAD_SIZE)
            scores = tl.dot(q, tl.trans(tl.load(at, mask, 0.0))) * scale
            if bias is not None:
                distance = tl.minimum(tl.maximum(n[None, :] - m[:, None], -REACH), REACH)
                scores += tl.load(bias + head * (2 * REACH + 1) + REACH + distance)
            scores = tl.where((n < end)[None, :], scores * LOG2_E, float("-inf"))
            new_max = tl.maximum(running_max, tl.max(scores, 1))
            weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(running_max - new_max)
            values = tl.load(at + KV_HEADS * HEAD_SIZE, mask, 0.0)
            acc = tl.dot(weights.to(q.dtype), values, acc * rescale[:, None])
            exp_sum = exp_sum * rescale + tl.sum(weights, 1)
            running_max = new_max
        own = (row >= next_row) & (row < end) & (d < HEAD_SIZE)
        tl.store(out + (row * Q_HEADS + head) * HEAD_SIZE + d, acc / exp_sum[:, None], own)
        next_row = end
