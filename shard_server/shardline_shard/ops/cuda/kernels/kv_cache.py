"""Writes and reads the KV cache, whose layout ops/reference/kv_cache.py describes."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.launch import await_inputs, launch
from shardline_shard.ops.interface import BLOCK_SIZE, AttentionParams, Batch, Heads, KvCache


def format_constants(cache: KvCache) -> dict[str, Any]:
    """LEVELS is above 0 for an integer cache, and MANTISSA for an FP8 cache. The strides are those
    of a block and of a token, in the data and in the scales."""
    mantissa = {"fp8_e4m3fn": 3, "fp8_e5m2": 2}.get(cache.format.name, 0)
    scale_strides = (0, 0) if cache.scales is None else cache.scales.stride()[:2]
    strides = (*cache.data.stride()[:2], *scale_strides)
    return {"LEVELS": cache.format.levels, "MANTISSA": mantissa, "STRIDES": strides}


def store(
    qkv: Tensor,
    params: AttentionParams,
    cache: KvCache,
    batch: Batch,
    rope: Tensor | None,
    hadamard_transform: Callable[[Tensor, KvCache], Tensor],
) -> Tensor:
    """Implements `Ops.store_kv`. The queries get the same transforms as the stored keys."""
    heads, is_float, format = params.heads, cache.data.is_floating_point(), format_constants(cache)
    all_heads, half = qkv.shape[1] // heads.size, 0 if rope is None else rope.shape[1] // 2
    addressing = batch.positions, batch.slots, batch.block_tables, batch.block_tables.stride(0)
    sizes: dict[str, Any] = {"Q_HEADS": heads.query, "KV_HEADS": heads.kv, "HEAD_SIZE": heads.size}
    sizes |= {"BLOCK_D": triton.next_power_of_2(heads.size), "KV_BLOCK": BLOCK_SIZE}
    copies = is_float and params.stores_kv
    if copies or rope is not None:
        block_h = min(16, 2048 // sizes["BLOCK_D"])
        launch(
            _store, (len(qkv), triton.cdiv(all_heads, block_h)), qkv,
            cache.data if copies else None, rope, batch.rope_indices, *addressing,
            STRIDE=qkv.stride(0), HEADS=all_heads, HALF=half, BLOCK_H=block_h,
            STRIDES=format["STRIDES"], **sizes,
        )  # fmt: skip
    qkv = hadamard_transform(qkv, cache)
    if params.stores_kv and not is_float:
        launch(
            _store_codes, (len(qkv), heads.kv), qkv, cache.data, cache.scales, params.kv_scales,
            *addressing, STRIDE=qkv.stride(0), SIDES=1 if heads.latent else 2, **sizes, **format,
            num_warps=1,
        )  # fmt: skip
    return qkv


def apply_rope(qkv: Tensor, heads: Heads, rope: Tensor) -> None:
    """Rotates queries and keys in place, by a table that has a row for each row of `qkv`."""
    count, block_d = heads.query + heads.kv, triton.next_power_of_2(heads.size)
    block_h = min(16, 2048 // block_d)
    launch(
        _store, (len(qkv), triton.cdiv(count, block_h)), qkv, None, rope, None, None, None, None, 0,
        STRIDE=qkv.stride(0), HEADS=count, Q_HEADS=heads.query, KV_HEADS=heads.kv,
        HEAD_SIZE=heads.size, HALF=rope.shape[1] // 2, STRIDES=None, BLOCK_H=block_h,
        BLOCK_D=block_d, KV_BLOCK=BLOCK_SIZE,
    )  # fmt: skip


@triton.jit
def _locate_row(
    positions: tl.tensor, slots: tl.tensor, block_tables: tl.tensor, table_stride: tl.tensor,
    KV_BLOCK: tl.constexpr,
) -> Any:  # fmt: skip
    """Gives this program's row, the row's position, and its block of the cache."""
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row).to(tl.int64)
    table = block_tables + tl.load(slots + row).to(tl.int64) * table_stride
    return row, position, tl.load(table + position // KV_BLOCK).to(tl.int64)


@triton.jit(do_not_specialize=["rope_rows", "table_stride"])
def _store(
    qkv: tl.tensor, cache: tl.tensor, rope: tl.tensor, rope_rows: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, block_tables: tl.tensor, table_stride: tl.tensor,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr, HALF: tl.constexpr, STRIDES: tl.constexpr, BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr, KV_BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Applies RoPE, and copies keys and values to a float cache.

    Queries are rotated in place. So are the keys if `cache` is None, which leaves them for
    `_store_codes`. HALF is half the number of dimensions that RoPE rotates.
    """
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    d = tl.arange(0, BLOCK_D)[None, :]
    source = qkv + row * STRIDE + head * HEAD_SIZE
    destination, rotates = source, (head < Q_HEADS + KV_HEADS) & (head < HEADS)
    if cache is not None:
        _, position, block = _locate_row(positions, slots, block_tables, table_stride, KV_BLOCK)
        cached = (head >= Q_HEADS) & (head < HEADS)
        token = cache + block * STRIDES[0] + position % KV_BLOCK * STRIDES[1]
        destination = tl.where(cached, token + (head - Q_HEADS) * HEAD_SIZE, source)
        copied = cached & (d < HEAD_SIZE) & ~(rotates & (d < 2 * HALF))
        tl.store(destination + d, tl.load(source + d, copied, 0.0), copied)
    if rope is not None:
        pair = rotates & (d < HALF)
        rope_row = row if rope_rows is None else tl.load(rope_rows + row).to(tl.int64)
        angles = rope + rope_row * 2 * HALF
        cos = tl.load(angles + d, d < HALF, 0.0)
        sin = tl.load(angles + HALF + d, d < HALF, 0.0)
        a = tl.load(source + d, pair, 0.0).to(tl.float32)
        b = tl.load(source + HALF + d, pair, 0.0).to(tl.float32)
        tl.debug_barrier()  # warps may share an element, so all read before any writes
        tl.store(destination + d, a * cos - b * sin, pair)
        tl.store(destination + HALF + d, b * cos + a * sin, pair)


@triton.jit(do_not_specialize=["table_stride"])
def _store_codes(
    qkv: tl.tensor, cache: tl.tensor, scales: tl.tensor, fp8_scales: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, block_tables: tl.tensor, table_stride: tl.tensor,
    STRIDE: tl.constexpr, SIDES: tl.constexpr, Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr, BLOCK_D: tl.constexpr, KV_BLOCK: tl.constexpr, LEVELS: tl.constexpr,
    MANTISSA: tl.constexpr, STRIDES: tl.constexpr,
) -> None:  # fmt: skip
    """Quantizes one row's key (side 0) and any value (side 1) of one head into the cache."""
    row, position, block = _locate_row(positions, slots, block_tables, table_stride, KV_BLOCK)
    side, d = tl.arange(0, SIDES)[:, None], tl.arange(0, BLOCK_D)
    head, inside = tl.program_id(1) + side * KV_HEADS, (d < HEAD_SIZE)[None, :]
    source = qkv + row * STRIDE + (Q_HEADS + head) * HEAD_SIZE
    x = tl.load(source + d[None, :], inside, 0.0).to(tl.float32)
    if LEVELS > 0:
        # The sum adds 0, or NaN if an input is not finite, so that quantizing does not hide it.
        abs_max = tl.maximum(tl.max(tl.abs(x), 1), 1e-30) + tl.sum(x * 0.0, 1)
        scale = abs_max[:, None] * (2 / LEVELS)
        tl.store(scales + block * STRIDES[2] + position % KV_BLOCK * STRIDES[3] + head, scale)
        codes = tl.minimum(tl.maximum(x / scale + LEVELS / 2, 0.0), LEVELS - 1).to(tl.int32)
    else:
        if fp8_scales is not None:
            x /= tl.load(fp8_scales + head)
        codes = fp8_codes(x, MANTISSA)
    token = cache + block * STRIDES[0] + position % KV_BLOCK * STRIDES[1]
    if LEVELS == 16:
        both = tl.sum(codes << 4 * side, 0)
        tl.store(token + tl.program_id(1) * HEAD_SIZE + d, both.to(tl.uint8), d < HEAD_SIZE)
    else:
        tl.store(token + head * HEAD_SIZE + d[None, :], codes.to(tl.uint8), inside)


@triton.jit
def fp8_codes(x: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    """Rounds to the nearest even FP8 code, and saturates. GPUs before sm_89 cannot convert."""
    magnitude = tl.minimum(tl.abs(x), 448.0 if MANTISSA == 3 else 57344.0)
    at_least_normal = tl.maximum(magnitude, 2.0**-6 if MANTISSA == 3 else 2.0**-14)
    exponent_bits = at_least_normal.to(tl.int32, bitcast=True) & 0x7F800000
    # Adding and subtracting this power of two rounds away the bits that FP8 lacks.
    rounder = (exponent_bits + (23 - MANTISSA << 23)).to(tl.float32, bitcast=True)
    half = (((magnitude + rounder) - rounder) * (2.0**-8 if MANTISSA == 3 else 1.0)).to(tl.float16)
    bits = half.to(tl.int16, bitcast=True).to(tl.int32)
    return bits >> 10 - MANTISSA & 0x7F | x.to(tl.int32, bitcast=True) >> 24 & 0x80


@triton.jit
def from_minifloat(codes: tl.tensor, BITS: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """Decodes FP4 or FP8 codes to float32, by moving their bits into a float16 and rescaling."""
    bits = (codes & (1 << BITS - 1) - 1) << 10 - MANTISSA | (codes >> BITS - 1 & 1) << 15
    half = bits.to(tl.int16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * (1 << 16 - (1 << BITS - 2 - MANTISSA))


@triton.jit
def read(
    keys: tl.tensor, mask: tl.tensor, SIDE: tl.constexpr, KEY_WIDTH: tl.constexpr,
    LEVELS: tl.constexpr, MANTISSA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Gives the keys at these addresses (SIDE 0) or their values (SIDE 1), without their scales.

    KEY_WIDTH is that of all a token's key heads.
    """
    if LEVELS == 16:
        x = tl.load(keys, mask, 0) >> 4 * SIDE & 15
    else:
        x = tl.load(keys + SIDE * KEY_WIDTH, mask, 0)
    if LEVELS > 0:
        return x.to(tl.float32) - (LEVELS - 1) / 2
    elif MANTISSA > 0:
        return from_minifloat(x.to(tl.int32), 8, MANTISSA)
    else:
        return x
