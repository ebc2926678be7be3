"""A matmul for each head, as latent attention needs before and after it attends."""

import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.launch import await_inputs, launch

_BLOCK_M, _BLOCK_N, _BLOCK_K = 32, 64, 64


def head_linear(x: Tensor, weights: Tensor, kept: int, appended: Tensor | None) -> Tensor:
    """Implements `Ops.head_linear`. It has one tiling, so a row's bits do not depend on others."""
    heads, outputs, inputs = weights.shape
    extra = 0 if appended is None else appended.shape[1]
    out = x.new_empty(len(x), heads * (kept + outputs) + extra)
    launch(
        _head_linear, (triton.cdiv(len(x), _BLOCK_M), triton.cdiv(outputs, _BLOCK_N), heads), x,
        weights, appended, out, len(x), HEADS=heads, N=outputs, K=inputs, KEPT=kept, EXTRA=extra,
        BLOCK_M=_BLOCK_M, BLOCK_N=_BLOCK_N, BLOCK_K=_BLOCK_K,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _head_linear(
    x: tl.tensor, weights: tl.tensor, appended: tl.tensor, out: tl.tensor, rows: tl.tensor,
    HEADS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, KEPT: tl.constexpr, EXTRA: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    m = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    columns, head, valid = tl.arange(0, BLOCK_N)[None, :], tl.program_id(2), m < rows
    n = tl.program_id(1) * BLOCK_N + columns
    x += (m * HEADS + head) * (KEPT + K)
    out += m * (HEADS * (KEPT + N) + EXTRA) + head * (KEPT + N)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for first in range(0, K, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)
        inputs = tl.load(x + KEPT + k[None, :], valid & (k < K)[None, :], 0.0)
        tile = tl.load(weights + (head * N + n) * K + k[:, None], (n < N) & (k < K)[:, None], 0.0)
        acc = tl.dot(inputs, tile, acc)
    tl.store(out + KEPT + n, acc, valid & (n < N))

    # A head's programs share its copying.
    step = tl.num_programs(1) * BLOCK_N
    for first in range(0, KEPT, step):
        inside = valid & (first + n < KEPT)
        tl.store(out + first + n, tl.load(x + first + n, inside, 0.0), inside)
    if appended is not None:  # noqa: SIM102 - the first is known while compiling
        if head == HEADS - 1:
            for first in range(0, EXTRA, step):
                inside = valid & (first + n < EXTRA)
                values = tl.load(appended + m * EXTRA + first + n, inside, 0.0)
                tl.store(out + KEPT + N + first + n, values, inside)
