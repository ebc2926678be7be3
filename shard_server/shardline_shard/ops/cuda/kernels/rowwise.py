"""Kernels that take each row by itself: residual and norm, QK norm, and activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.launch import await_inputs, launch
from shardline_shard.ops.interface import Activation, Heads, Norm, QkNorm


def add_norm(residual: Tensor, delta: Tensor | None, norm: Norm, dtype: torch.dtype) -> Tensor:
    rows, width = residual.shape
    out, block = residual.new_empty(rows, width, dtype=dtype), triton.next_power_of_2(width)
    launch(
        _add_norm, (rows,), residual, delta, norm.weight, norm.bias, out, norm.eps,
        WIDTH=width, BLOCK=block, LAYER_NORM=norm.layer_norm, num_warps=8 if block > 2048 else 4,
    )  # fmt: skip
    return out


@triton.jit
def _add_norm(
    residual: tl.tensor, delta: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor,
    eps: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, LAYER_NORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    gain = tl.load(weight + column, inside, 0.0)
    await_inputs(PDL)
    x = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if delta is not None:
        x += tl.load(delta + at, inside, 0.0).to(tl.float32)
        tl.debug_barrier()  # warps may share an element, so all read before any writes
        tl.store(residual + at, x, inside)
    if LAYER_NORM:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain
    if bias is not None:
        x += tl.load(bias + column, inside, 0.0)
    tl.store(out + at, x, inside)


def mean_squares(qkv: Tensor, heads: Heads, widths: tuple[int, int]) -> Tensor:
    """Implements `Ops.mean_squares`. torch would choose its order of summing by the batch."""
    out = qkv.new_empty((len(qkv), 2), dtype=torch.float32)
    queries, keys = heads.query * heads.size, heads.kv * heads.size
    launch(
        _mean_squares, (len(qkv),), qkv, out, *widths, QUERIES=queries, KEYS=keys,
        SKIPPED=heads.size if heads.skipped else 0, BLOCK=triton.next_power_of_2(queries + keys),
    )  # fmt: skip
    return out


@triton.jit
def _mean_squares(
    qkv: tl.tensor, out: tl.tensor, query_width: tl.tensor, key_width: tl.tensor,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SKIPPED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(qkv + row * (QUERIES + 2 * KEYS) + column, column < QUERIES + KEYS, 0.0)
    squares = x.to(tl.float32) * x.to(tl.float32)
    tl.store(out + 2 * row, tl.sum(tl.where(column < QUERIES, squares, 0.0)) / query_width)
    keys = tl.where(column >= QUERIES + SKIPPED, squares, 0.0)
    tl.store(out + 2 * row + 1, tl.sum(keys) / key_width)


def qk_norm(qkv: Tensor, heads: Heads, norm: QkNorm, means: Tensor | None) -> None:
    count, block_d = len(norm.weight) // heads.size, triton.next_power_of_2(heads.size)
    block_h = max(1, min(8, 2048 // block_d))
    launch(
        _qk_norm, (len(qkv), triton.cdiv(count, block_h)), qkv, norm.weight, means, norm.eps,
        STRIDE=qkv.stride(0), HEADS=count, Q_HEADS=heads.query, HEAD_SIZE=heads.size,
        BLOCK_H=block_h, BLOCK_D=block_d,
    )  # fmt: skip


@triton.jit
def _qk_norm(
    qkv: tl.tensor, weight: tl.tensor, means: tl.tensor, eps: tl.tensor, STRIDE: tl.constexpr,
    HEADS: tl.constexpr, Q_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    d = tl.arange(0, BLOCK_D)[None, :]
    column, inside = head[:, None] * HEAD_SIZE + d, (head < HEADS)[:, None] & (d < HEAD_SIZE)
    at = qkv + row * STRIDE + column
    x = tl.load(at, inside, 0.0).to(tl.float32)
    if means is None:
        mean = tl.sum(x * x, 1) / HEAD_SIZE
    else:
        mean = tl.load(means + 2 * row + tl.where(head < Q_HEADS, 0, 1))
    tl.debug_barrier()  # warps may share an element, so all read before any writes
    tl.store(at, x * tl.rsqrt(mean + eps)[:, None] * tl.load(weight + column, inside, 0.0), inside)


def activate(x: Tensor, kind: Activation, up: Tensor | None, gain: Tensor | None) -> Tensor:
    """activation(x) * up * gain. If x has only one column, that serves all of up's."""
    like = x if up is None else up
    out = like.new_empty(like.shape)
    launch(
        _activate, (len(x), triton.cdiv(out.shape[1], 1024)), x, up, gain, out, WIDTH=out.shape[1],
        STRIDE=x.stride(0), UP_STRIDE=like.stride(0), STEP=int(x.shape[1] > 1), BLOCK=1024,
        KIND=kind,
    )  # fmt: skip
    return out


@triton.jit
def _activate(
    source: tl.tensor, ups: tl.tensor, gain: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr,
    STRIDE: tl.constexpr, UP_STRIDE: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr,
    KIND: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    x = tl.load(source + row * STRIDE + column * STEP, inside, 0.0).to(tl.float32)
    if KIND == "silu":
        x *= tl.sigmoid(x)
    elif KIND == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.70710678)
    elif KIND == "gelu_tanh":
        # (1 + tanh(z)) / 2 equals sigmoid(2 z).
        x *= tl.sigmoid(1.59576912 * (x + 0.044715 * x * x * x))
    elif KIND == "clamped_silu":
        x = tl.minimum(x, 7.0)
        x *= tl.sigmoid(1.702 * x)
    elif KIND == "sigmoid":
        x = tl.sigmoid(x)
    elif KIND == "relu2":
        x *= tl.maximum(x, 0.0)
    else:
        x = tl.maximum(x, 0.0)
    if ups is not None:
        up = tl.load(ups + row * UP_STRIDE + column, inside, 0.0).to(tl.float32)
        if KIND == "clamped_silu":
            up = tl.minimum(tl.maximum(up, -7.0), 7.0) + 1
        x *= up
    if gain is not None:
        x *= tl.load(gain + column, inside, 0.0)
    tl.store(out + row * WIDTH + column, x, inside)


def put_rows(x: Tensor, source: Tensor, index: Tensor, add: bool) -> None:
    launch(
        _put_rows, (len(x), triton.cdiv(x.shape[1], 1024)), x, source, index, WIDTH=x.shape[1],
        SOURCE_STRIDE=source.stride(0), ADD=add, BLOCK=1024,
    )  # fmt: skip


@triton.jit(do_not_specialize=["index"])
def _put_rows(
    x: tl.tensor, source: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source_row = tl.load(index + row).to(tl.int64)
    at, inside = x + row * WIDTH + column, (column < WIDTH) & (source_row >= 0)
    value = tl.load(source + source_row * SOURCE_STRIDE + column, inside, 0.0)
    if ADD:
        value += tl.load(at, inside, 0.0)
    tl.store(at, value, inside)
