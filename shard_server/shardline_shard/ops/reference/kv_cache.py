"""The KV cache's layout on `reference` and `cuda`, with reads and writes in plain torch.

The data is [blocks, BLOCK_SIZE, key heads | value heads, head size], and a latent cache has only
key heads. In int4 a key and its value share their bytes, with the key in the low four bits. The
integer formats also keep a float32 scale for each token and head, after each block's data.
"""

import math
from typing import TypeAlias

import torch
from torch import Tensor

from shardline_shard.ops.interface import BLOCK_SIZE, Heads, KvCache, KvFormat
from shardline_shard.weights.rotated import hadamard

Indices: TypeAlias = tuple[Tensor, Tensor]  # of some tokens: their blocks, and their places in them
_FP8 = {"fp8_e4m3fn": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def cache_in(memory: Tensor, heads: Heads, format: KvFormat) -> KvCache:
    def take(start: int, dtype: torch.dtype, *shape: int) -> Tensor:
        size = BLOCK_SIZE * math.prod(shape) * dtype.itemsize
        return memory[:, start : start + size].view(dtype).view(-1, BLOCK_SIZE, *shape)

    all_heads = heads.kv * (1 if heads.latent else 2)
    data = take(0, format.dtype, heads.kv if format.levels == 16 else all_heads, heads.size)
    return KvCache(
        format,
        data,
        take(math.prod(data.shape[1:]), torch.float32, all_heads) if format.levels else None,
        hadamard(format.rotation).to(memory.device) if format.rotation else None,
    )


def hadamard_transform(x: Tensor, cache: KvCache) -> Tensor:
    """Spreads each head's outliers over its dimensions, if the cache's format asks for that.

    Queries and keys both get it, which leaves their dot products unchanged. Values get it too, and
    a second transform of the attention output undoes that.
    """
    if cache.hadamard is None:
        return x
    return (x.reshape(-1, len(cache.hadamard)) @ cache.hadamard.to(x.dtype)).view(x.shape)


def cache_indices(block_tables: Tensor, slots: Tensor, positions: Tensor) -> Indices:
    return block_tables[slots, positions // BLOCK_SIZE].long(), positions.long() % BLOCK_SIZE


def write(cache: KvCache, indices: Indices, x: Tensor, fp8_scales: Tensor | None) -> None:
    """Stores x [tokens, key heads | value heads, head size] in the format of the cache."""
    if cache.scales is not None:
        levels = cache.format.levels
        scales = x.abs().amax(-1).clamp(min=1e-30) * (2 / levels)
        codes = (x / scales[..., None] + (levels - 1) / 2).clamp(0, levels - 1).round().byte()
        if levels == 16:
            keys, values = codes.chunk(2, dim=1)
            codes = keys | values << 4
        cache.data[indices] = codes
        cache.scales[indices] = scales
        return
    dtype = _FP8.get(cache.format.name, cache.data.dtype)
    if dtype != cache.data.dtype and fp8_scales is not None:
        x = x / fp8_scales.view(-1, 1)
    limit = torch.finfo(dtype).max
    cache.data[indices] = x.clamp(-limit, limit).to(dtype).view(cache.data.dtype)


def read(cache: KvCache, indices: Indices, fp8_scales: Tensor | None) -> Tensor:
    """Gives float32 [tokens, key heads | value heads, head size]."""
    data, levels = cache.data[indices], cache.format.levels
    if cache.scales is not None:
        codes = torch.cat([data & 15, data >> 4], dim=1) if levels == 16 else data
        return (codes - (levels - 1) / 2) * cache.scales[indices][..., None]
    if cache.format.name not in _FP8:
        return data.float()
    x = data.view(_FP8[cache.format.name]).float()
    return x if fp8_scales is None else x * fp8_scales.view(-1, 1)
