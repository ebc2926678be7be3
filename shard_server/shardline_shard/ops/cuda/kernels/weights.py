"""Loads a tile of weights for a tensor core, from floats or from the layout of `packing.Packed`."""

import math
from typing import Any

import triton
import triton.language as tl

from shardline_shard.ops.cuda.kernels import dequantize_ptx as ptx
from shardline_shard.ops.cuda.kernels.kv_cache import from_minifloat
from shardline_shard.ops.cuda.kernels.launch import INTERPRETED
from shardline_shard.ops.cuda.packing import FRAGMENT, Packed, StackedExperts
from shardline_shard.weights.types import IQ4_WORDS

_FRAGMENT, _TILE = tl.constexpr(FRAGMENT), tl.constexpr(FRAGMENT**2)
_IQ4_LOW, _IQ4_HIGH = map(tl.constexpr, IQ4_WORDS)
FLOAT_FORMAT: dict[str, Any] = {"BITS": 16, "CODES": "floats", "GROUP": 0, "RUN": 0}


def format_constants(weight: Packed | StackedExperts, block_k: int) -> dict[str, Any]:
    """RUN consecutive inputs of a tile share a scale. GROUP is 0 if a whole row does."""
    group = 0 if weight.group == weight.depth else weight.group
    return {
        "BITS": weight.bits,
        "CODES": weight.codes,
        "GROUP": group,
        "RUN": math.gcd(group, block_k),
    }


@triton.jit
def load_weights(
    words: tl.tensor, scales: tl.tensor, first_n: tl.tensor, first_k: tl.tensor, N: tl.tensor,
    K: tl.tensor, DTYPE: tl.constexpr, BITS: tl.constexpr, CODES: tl.constexpr,
    GROUP: tl.constexpr, RUN: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Gives a [BLOCK_N, BLOCK_K] tile of an [N, K] matrix, with zeros outside it.

    EVEN_K says that K is a multiple of BLOCK_K, which saves a mask.

    Quantized weights come without their `unit`. The reshapes move no data, as Triton loads each
    word straight into the thread that needs it. It does that only if nothing but loads and
    constants lead to the result, so `tl.arange` can serve for addresses alone.
    """
    n = first_n + tl.arange(0, BLOCK_N)[:, None]
    if BITS == 16:
        k = first_k + tl.arange(0, BLOCK_K)[None, :]
        return tl.load(words + n.to(tl.int64) * K + k, n < N if EVEN_K else (n < N) & (k < K), 0.0)
    else:
        DEPTH: tl.constexpr = 16 // BITS * _FRAGMENT  # inputs in a packed tile
        TILES: tl.constexpr = BLOCK_K // DEPTH
        strip = first_n // _FRAGMENT + tl.arange(0, BLOCK_N // _FRAGMENT)[:, None]
        width = tl.cdiv(K, DEPTH) * _TILE
        column = first_k // DEPTH * _TILE + tl.arange(0, TILES * _TILE)[None, :]
        inside = strip * _FRAGMENT < N if EVEN_K else (strip * _FRAGMENT < N) & (column < width)
        tile = tl.load(words + strip.to(tl.int64) * width + column, inside, 0)
        tile = tile.reshape(BLOCK_N // _FRAGMENT, TILES, 8, 4, 2, 2, 2).permute(0, 5, 2, 1, 4, 3, 6)
        tile = tile.reshape(BLOCK_N, TILES, _FRAGMENT)
        if BITS == 4:
            values = tl.join(
                tl.join(_field(tile, 0, DTYPE, 4, CODES), _field(tile, 4, DTYPE, 4, CODES)),
                tl.join(_field(tile, 8, DTYPE, 4, CODES), _field(tile, 12, DTYPE, 4, CODES)),
            ).permute(0, 1, 4, 3, 2)
        else:
            values = tl.join(_field(tile, 0, DTYPE, 8, CODES), _field(tile, 8, DTYPE, 8, CODES))
            values = values.permute(0, 1, 3, 2)

        k = first_k + tl.arange(0, BLOCK_K // RUN)[None, :] * RUN
        at = scales + (k // GROUP if GROUP else k * 0) * N + n
        pairs = tl.load(at, n < N if EVEN_K else (n < N) & (k < K), 0)
        if pairs.dtype == tl.int16:
            pairs = pairs.to(tl.int32) & 0xFFFF
        pairs = pairs[:, :, None].broadcast_to(BLOCK_N, BLOCK_K // RUN, RUN)
        values, pairs = values.reshape(BLOCK_N, BLOCK_K), pairs.reshape(BLOCK_N, BLOCK_K)
        return _scale(values, pairs, BITS, CODES)


@triton.jit
def _field(
    words: tl.tensor, SHIFT: tl.constexpr, DTYPE: tl.constexpr, BITS: tl.constexpr,
    CODES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The codes of one bit field, as 16-bit floats for `_scale`."""
    if INTERPRETED:
        codes = words.to(tl.int32) >> SHIFT & (1 << BITS) - 1
        if CODES == "floats":
            return from_minifloat(codes, BITS, 1 if BITS == 4 else 3).to(DTYPE)
        elif CODES == "table":
            entries = tl.where(codes < 8, _IQ4_LOW, _IQ4_HIGH) >> (codes & 7) * 8
            return entries.to(tl.int8).to(tl.float32).to(DTYPE)
        else:
            return (codes - (1 << BITS - 1)).to(tl.float32).to(DTYPE)
    else:
        PTX: tl.constexpr = ptx.field(SHIFT, DTYPE.is_bf16(), BITS, CODES)
        return tl.inline_asm_elementwise(PTX, "=r,r", [words], tl.zeros([], DTYPE).dtype, True, 2)


@triton.jit
def _scale(
    values: tl.tensor, pairs: tl.tensor, BITS: tl.constexpr, CODES: tl.constexpr
) -> tl.tensor:
    if INTERPRETED:
        scale = pairs.to(tl.int16).to(values.dtype, bitcast=True).to(tl.float32)
        offset = (pairs >> 16).to(tl.int16).to(values.dtype, bitcast=True).to(tl.float32)
        if CODES == "zero points":
            offset *= scale
        return (values.to(tl.float32) * scale + offset).to(values.dtype)
    else:
        PTX: tl.constexpr = ptx.scale(values.dtype.is_bf16(), BITS, CODES)
        return tl.inline_asm_elementwise(PTX, "=r,r,r,r", [values, pairs], values.dtype, True, 2)
