"""Writes and reads the KV cache, whose layout ops/reference/kv_cache.py describes."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.kernels.launch import await_inputs, launch
from shardline_shard.ops.interface import BLOCK_SIZE, AttentionParams, Batch, KvCache


def format_constants(cache: KvCache) -> dict[str, Any]:
    """LEVELS is above 0 for an integer cache, and MANTISSA for an FP8 cache."""
    mantissa = {"fp8_e4m3fn": 3, "fp8_e5m2": 2}.get(cache.format.name, 0)
    return {"LEVELS": cache.format.levels, "MANTISSA": mantissa}


def store(
    qkv: Tensor,
    params: AttentionParams,
    cache: KvCache,
    batch: Batch,
    rope: Tensor | None,
    hadamard_transform: Callable[[Tensor, KvCache], Tensor],
) -> Tensor:
    """Implements `Ops.store_kv`. The queries get the same transforms as the stored keys."""
    heads, is_float = params.heads, cache.data.is_floating_point()
    all_heads, half = heads.query + 2 * heads.kv, 0 if rope is None else rope.shape[1] // 2
    addressing = batch.positions, batch.slots, batch.block_tables, batch.block_tables.stride(0)
    sizes: dict[str, Any] = {"Q_HEADS": heads.query, "KV_HEADS": heads.kv, "HEAD_SIZE": heads.size}
    sizes |= {"BLOCK_D": triton.next_power_of_2(heads.size), "KV_BLOCK": BLOCK_SIZE}
    if is_float or rope is not None:
        launch(
            _store, (len(qkv), triton.cdiv(all_heads, 16)), qkv, cache.data if is_float else None,
            rope, *addressing, HALF=half, BLOCK_H=16, **sizes,
        )  # fmt: skip
    if not is_float:
        qkv = hadamard_transform(qkv, cache)
        launch(
            _store_codes, (len(qkv), heads.kv), qkv, cache.data, cache.scales, params.kv_scales,
            *addressing, **sizes, **format_constants(cache), num_warps=1,
        )  # fmt: skip
    return qkv


@triton.jit
def _locate_row(
    positions: tl.tensor, slots: tl.tensor, block_tables: tl.tensor, table_stride: tl.tensor,
    KV_BLOCK: tl.constexpr,
) -> Any:  # fmt: skip
    """Gives this program's row, the row's position, and its index in the cache."""
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row).to(tl.int64)
    table = block_tables + tl.load(slots + row).to(tl.int64) * table_stride
    block = tl.load(table + position // KV_BLOCK)
    return row, position, block.to(tl.int64) * KV_BLOCK + position % KV_BLOCK


@triton.jit(do_not_specialize=["table_stride"])
def _store(
    qkv: tl.tensor, cache: tl.tensor, rope: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, block_tables: tl.tensor, table_stride: tl.tensor,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, HALF: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, KV_BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Applies RoPE, and copies keys and values to a float cache.

    Queries are rotated in place. So are the keys if `cache` is None, which leaves them for
    `_store_codes`. HALF is half the number of dimensions that RoPE rotates.
    """
    await_inputs(PDL)
    row, position, cache_index = _locate_row(positions, slots, block_tables, table_stride, KV_BLOCK)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    d = tl.arange(0, BLOCK_D)[None, :]
    source = qkv + (row * (Q_HEADS + 2 * KV_HEADS) + head) * HEAD_SIZE
    destination, rotates = source, head < Q_HEADS + KV_HEADS
    if cache is not None:
        cached = (head >= Q_HEADS) & (head < Q_HEADS + 2 * KV_HEADS)
        destination = tl.where(
            cached, cache + (cache_index * 2 * KV_HEADS + head - Q_HEADS) * HEAD_SIZE, source
        )
        copied = cached & (d < HEAD_SIZE) & ~(rotates & (d < 2 * HALF))
        tl.store(destination + d, tl.load(source + d, copied, 0.0), copied)
    if rope is not None:
        pair = rotates & (d < HALF)
        cos = tl.load(rope + position * 2 * HALF + d, d < HALF, 0.0)
        sin = tl.load(rope + position * 2 * HALF + HALF + d, d < HALF, 0.0)
        a = tl.load(source + d, pair, 0.0).to(tl.float32)
        b = tl.load(source + HALF + d, pair, 0.0).to(tl.float32)
        tl.debug_barrier()  # warps may share an element, so all read before any writes
        tl.store(destination + d, a * cos - b * sin, pair)
        tl.store(destination + HALF + d, b * cos + a * sin, pair)


@triton.jit(do_not_specialize=["table_stride"])
def _store_codes(
    qkv: tl.tensor, cache: tl.tensor, scales: tl.tensor, fp8_scales: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, block_tables: tl.tensor, table_stride: tl.tensor,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, BLOCK_D: tl.constexpr,
    KV_BLOCK: tl.constexpr, LEVELS: tl.constexpr, MANTISSA: tl.constexpr,
) -> None:  # fmt: skip
    """Quantizes one row's key (side 0) and value (side 1) of one head into the cache."""
    row, _, cache_index = _locate_row(positions, slots, block_tables, table_stride, KV_BLOCK)
    side, d = tl.arange(0, 2)[:, None], tl.arange(0, BLOCK_D)
    head, inside = tl.program_id(1) + side * KV_HEADS, (d < HEAD_SIZE)[None, :]
    source = qkv + (row * (Q_HEADS + 2 * KV_HEADS) + Q_HEADS + head) * HEAD_SIZE
    x = tl.load(source + d[None, :], inside, 0.0).to(tl.float32)
    if LEVELS > 0:
        # The sum adds 0, or NaN if an input is not finite, so that quantizing does not hide it.
        abs_max = tl.maximum(tl.max(tl.abs(x), 1), 1e-30) + tl.sum(x * 0.0, 1)
        scale = abs_max[:, None] * (2 / LEVELS)
        tl.store(scales + cache_index * 2 * KV_HEADS + head, scale)
        codes = tl.minimum(tl.maximum(x / scale + LEVELS / 2, 0.0), LEVELS - 1).to(tl.int32)
    else:
        if fp8_scales is not None:
            x /= tl.load(fp8_scales + head)
        codes = fp8_codes(x, MANTISSA)
    if LEVELS == 16:
        both = tl.sum(codes << 4 * side, 0)
        destination = cache + (cache_index * KV_HEADS + tl.program_id(1)) * HEAD_SIZE
        tl.store(destination + d, both.to(tl.uint8), d < HEAD_SIZE)
    else:
        destination = cache + (cache_index * 2 * KV_HEADS + head) * HEAD_SIZE
        tl.store(destination + d[None, :], codes.to(tl.uint8), inside)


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
    cache: tl.tensor, cache_index: tl.tensor, kv_head: tl.tensor, d: tl.tensor, mask: tl.tensor,
    SIDE: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    LEVELS: tl.constexpr, MANTISSA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Gives keys (SIDE 0) or values (SIDE 1) as [tokens, head size], without their scales."""
    if LEVELS == 16:
        at = cache + (cache_index[:, None] * KV_HEADS + kv_head) * HEAD_SIZE + d
        x = tl.load(at, mask, 0) >> 4 * SIDE & 15
    else:
        at = cache + ((cache_index[:, None] * 2 + SIDE) * KV_HEADS + kv_head) * HEAD_SIZE + d
        x = tl.load(at, mask, 0)
    if LEVELS > 0:
        return x.to(tl.float32) - (LEVELS - 1) / 2
    elif MANTISSA > 0:
        return from_minifloat(x.to(tl.int32), 8, MANTISSA)
    else:
        return x
