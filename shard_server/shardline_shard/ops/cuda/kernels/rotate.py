"""Prepares a matmul's inputs for a RotatedWeight: the gain, then the Hadamard rotation."""

import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.launch import await_inputs, launch
from shardline_shard.weights.rotated import ROTATION

_BLOCKS = 16  # rotations in one program, which are the rows of one dot


def rotate(x: Tensor, gain: Tensor, experts: Tensor | None = None) -> Tensor:
    """With `experts`, the expert of each (token, choice) pair, `gain` is [experts, inputs]. The
    result then has a row for each pair, whether x has that or one for each token."""
    rows, inputs = len(x if experts is None else experts), x.shape[1]
    out = x.new_empty(rows, inputs + -inputs % ROTATION)
    launch(
        _rotate, (rows, triton.cdiv(inputs, _BLOCKS * ROTATION)), x, gain, experts, out,
        INPUTS=inputs, DEPTH=out.shape[1], PAIRS_PER_ROW=rows // len(x), BLOCKS=_BLOCKS,
        SIZE=ROTATION,
    )  # fmt: skip
    return out


@triton.jit
def _rotate(
    x: tl.tensor, gain: tl.tensor, experts: tl.tensor, out: tl.tensor, INPUTS: tl.constexpr,
    DEPTH: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, BLOCKS: tl.constexpr, SIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    # An entry of Sylvester's matrix is negative if its indices share an odd number of bits.
    i = tl.arange(0, SIZE)
    parity = i[:, None] & i[None, :]
    for shift in tl.static_range(3):
        parity ^= parity >> (1 << shift)
    hadamard = tl.where(parity & 1 == 0, SIZE**-0.5, -(SIZE**-0.5)).to(x.dtype.element_ty)

    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    k = (tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS))[:, None] * SIZE + i[None, :]
    if experts is not None:
        gain += tl.load(experts + row) * INPUTS
    values = tl.load(x + row // PAIRS_PER_ROW * INPUTS + k, k < INPUTS, 0.0).to(tl.float32)
    values *= tl.load(gain + k, k < INPUTS, 0.0)
    tl.store(out + row * DEPTH + k, tl.dot(values.to(hadamard.dtype), hadamard), k < DEPTH)
