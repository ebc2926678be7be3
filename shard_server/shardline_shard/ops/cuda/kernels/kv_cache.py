"""Writes and reads the KV cache, whose layout ops/reference/kv_cache.py describes."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.launch import launch
from shardline_shard.ops.interface import BLOCK_SIZE, AttentionParams, Batch, KvCache
from shardline_shard.ops.reference.kv_cache import hadamard_transform


def format_of(cache: KvCache) -> dict[str, Any]:
    mantissa = {"fp8_e4m3fn": 3, "fp8_e5m2": 2}.get(cache.format.name, 0)
    return {"LEVELS": cache.format.levels, "MANTISSA": mantissa}


def store(
    qkv: Tensor, attention: AttentionParams, cache: KvCache, batch: Batch, rope: Tensor | None
) -> Tensor:
    """Gives qkv with its queries rotated as the stored keys are."""
    heads, plain = attention.heads, cache.data.is_floating_point()
    count, half = heads.query + 2 * heads.kv, 0 if rope is None else rope.shape[1] // 2
    places = batch.positions, batch.slots, batch.block_tables, batch.block_tables.stride(0)
    sizes: dict[str, Any] = {"QUERY": heads.query, "KV": heads.kv, "SIZE": heads.size}
    sizes |= {"BLOCK_D": triton.next_power_of_2(heads.size), "PAGE": BLOCK_SIZE}
    if plain or rope is not None:
        launch(
            _store, (len(qkv), triton.cdiv(count, 16)), qkv, cache.data if plain else None, rope,
            *places, HALF=half, BLOCK_H=16, **sizes,
        )  # fmt: skip
    if not plain:
        qkv = hadamard_transform(qkv, cache)
        launch(
            _store_codes, (len(qkv), heads.kv), qkv, cache.data, cache.scales, attention.kv_scales,
            *places, **sizes, **format_of(cache), num_warps=1,
        )  # fmt: skip
    return qkv


@triton.jit
def _place(
    positions: tl.tensor, slots: tl.tensor, tables: tl.tensor, table_stride: tl.tensor,
    PAGE: tl.constexpr,
) -> Any:  # fmt: skip
    """This program's row, its position, and its cache_index in the cache."""
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row).to(tl.int64)
    block = tl.load(tables + tl.load(slots + row).to(tl.int64) * table_stride + position // PAGE)
    return row, position, block.to(tl.int64) * PAGE + position % PAGE


@triton.jit(do_not_specialize=["table_stride"])
def _store(
    qkv: tl.tensor, cache: tl.tensor, rope: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, tables: tl.tensor, table_stride: tl.tensor,
    QUERY: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    """Applies RoPE, in place to what does not go to a page."""
    row, position, cache_index = _place(positions, slots, tables, table_stride, PAGE)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    d = tl.arange(0, BLOCK_D)[None, :]
    source = qkv + (row * (QUERY + 2 * KV) + head) * SIZE
    target, rotates = source, head < QUERY + KV
    if cache is not None:
        cached = (head >= QUERY) & (head < QUERY + 2 * KV)
        target = tl.where(cached, cache + (cache_index * 2 * KV + head - QUERY) * SIZE, source)
        plain = cached & (d < SIZE) & ~(rotates & (d < 2 * HALF))
        tl.store(target + d, tl.load(source + d, plain, 0.0), plain)
    if rope is not None:
        pair = rotates & (d < HALF)
        cos = tl.load(rope + position * 2 * HALF + d, d < HALF, 0.0)
        sin = tl.load(rope + position * 2 * HALF + HALF + d, d < HALF, 0.0)
        a = tl.load(source + d, pair, 0.0).to(tl.float32)
        b = tl.load(source + HALF + d, pair, 0.0).to(tl.float32)
        tl.debug_barrier()  # several warps may hold one element; all read before any writes
        tl.store(target + d, a * cos - b * sin, pair)
        tl.store(target + HALF + d, b * cos + a * sin, pair)


@triton.jit(do_not_specialize=["table_stride"])
def _store_codes(
    qkv: tl.tensor, cache: tl.tensor, scales: tl.tensor, fp8_scales: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, tables: tl.tensor, table_stride: tl.tensor,
    QUERY: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr, BLOCK_D: tl.constexpr,
    PAGE: tl.constexpr, LEVELS: tl.constexpr, MANTISSA: tl.constexpr,
) -> None:  # fmt: skip
    row, _, cache_index = _place(positions, slots, tables, table_stride, PAGE)
    side, d = tl.arange(0, 2)[:, None], tl.arange(0, BLOCK_D)
    head, inside = tl.program_id(1) + side * KV, (d < SIZE)[None, :]
    x = tl.load(qkv + (row * (QUERY + 2 * KV) + QUERY + head) * SIZE + d[None, :], inside, 0.0)
    x = x.to(tl.float32)
    if LEVELS > 0:
        # The sum is NaN if an input is not finite.
        peak = tl.maximum(tl.max(tl.abs(x), 1), 1e-30) + tl.sum(x * 0.0, 1)
        scale = peak[:, None] * (2 / LEVELS)
        tl.store(scales + cache_index * 2 * KV + head, scale)
        codes = tl.minimum(tl.maximum(x / scale + LEVELS / 2, 0.0), LEVELS - 1).to(tl.int32)
    else:
        if fp8_scales is not None:
            x /= tl.load(fp8_scales + head)
        codes = _fp8_codes(x, MANTISSA)
    if LEVELS == 16:
        both = tl.sum(codes << 4 * side, 0)
        tl.store(
            cache + (cache_index * KV + tl.program_id(1)) * SIZE + d, both.to(tl.uint8), d < SIZE
        )
    else:
        tl.store(
            cache + (cache_index * 2 * KV + head) * SIZE + d[None, :], codes.to(tl.uint8), inside
        )


@triton.jit
def _fp8_codes(x: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    """By hand, as cards before sm_89 cannot convert. Rounds to nearest even, and saturates."""
    size = tl.minimum(tl.abs(x), 448.0 if MANTISSA == 3 else 57344.0)
    binade = tl.maximum(size, 2.0**-6 if MANTISSA == 3 else 2.0**-14).to(tl.int32, bitcast=True)
    rounder = ((binade & 0x7F800000) + (23 - MANTISSA << 23)).to(tl.float32, bitcast=True)
    half = (((size + rounder) - rounder) * (2.0**-8 if MANTISSA == 3 else 1.0)).to(tl.float16)
    bits = half.to(tl.int16, bitcast=True).to(tl.int32)
    return bits >> 10 - MANTISSA & 0x7F | x.to(tl.int32, bitcast=True) >> 24 & 0x80


@triton.jit
def from_minifloat(codes: tl.tensor, BITS: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """int32 codes to float32, by moving their bits into a half-precision number."""
    bits = (codes & (1 << BITS - 1) - 1) << 10 - MANTISSA | (codes >> BITS - 1 & 1) << 15
    half = bits.to(tl.int16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * (1 << 16 - (1 << BITS - 2 - MANTISSA))


@triton.jit
def read(
    cache: tl.tensor, cache_index: tl.tensor, kv_head: tl.tensor, d: tl.tensor, stored: tl.tensor,
    SIDE: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr,
    LEVELS: tl.constexpr, MANTISSA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Keys (side 0) or values [cache_indices, head size], before their scales."""
    if LEVELS == 16:
        x = (
            tl.load(cache + (cache_index[:, None] * KV + kv_head) * SIZE + d, stored, 0) >> 4 * SIDE
            & 15
        )
    else:
        x = tl.load(
            cache + ((cache_index[:, None] * 2 + SIDE) * KV + kv_head) * SIZE + d, stored, 0
        )
    if LEVELS > 0:
        return x.to(tl.float32) - (LEVELS - 1) / 2
    elif MANTISSA > 0:
        return from_minifloat(x.to(tl.int32), 8, MANTISSA)
    else:
        return x
