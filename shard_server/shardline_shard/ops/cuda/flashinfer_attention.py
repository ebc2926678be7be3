"""FlashInfer's paged attention for decoding (XQA), which is an optional extra.

It is the one that fits. FlashInfer's wrappers plan each step on the host, which a CUDA graph cannot
replay, and flash-attn 2 needs blocks of 256 tokens. XQA reads our cache in place, and takes its
block tables and lengths on the device.
"""

import importlib

import torch
from torch import Tensor

from shardline_shard.ops.interface import BLOCK_SIZE, AttentionParams, Batch, KvCache, KvFormat

_WORKSPACE_BYTES = 32 << 20  # 8 MiB of semaphores, then about 16 KiB for each SM
_TABLES, _LENGTHS = -1, -2  # in the keys of Batch.attention_plans, where ours have a window


def unsupported(params: AttentionParams, format: KvFormat, device: torch.device) -> str | None:
    """What XQA lacks for this layer, if anything."""
    heads, (major, minor) = params.heads, torch.cuda.get_device_capability(device)
    problems = {
        f"compute capability {major}.{minor}": major not in (9, 10, 12),
        f"a KV cache in {format.name}": not format.dtype.is_floating_point,
        # It loads values from before the window and multiplies them by 0. Those blocks may belong
        # to another sequence by then, whose NaN would spread.
        "a sliding window over freed blocks": params.window,
        "a latent cache": heads.latent,
        "queries that are scaled by position": params.boost,
        "a soft cap": params.cap,
        "ALiBi": params.slopes is not None,
        f"heads of size {heads.size}": heads.size % 16 or heads.size > 256,
        "over 32 query heads for a KV head": heads.queries_per_kv > 32,
        "a KV head whose queries are on two shards": heads.query != heads.kv * heads.queries_per_kv,
    }
    return next((problem for problem, applies in problems.items() if applies), None)


class FlashInferAttention:
    """Takes the arguments of `Ops.attend`, for a batch in which each row is a tile."""

    def __init__(self, device: torch.device) -> None:
        library = importlib.import_module("flashinfer")
        self.version: str = library.__version__
        self._decode = library.decode.xqa_batch_decode_with_kv_cache
        # It must start as zeros, and stay at one address for the graphs.
        self._workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)

    def __call__(
        self, qkv: Tensor, params: AttentionParams, cache: KvCache, batch: Batch
    ) -> Tensor:
        heads, plans, group = params.heads, batch.attention_plans, batch.block_tables
        if (key := (_TABLES, int(group.storage_offset()))) not in plans:
            plans[key] = group.index_select(0, batch.slots)
        if (lengths := (_LENGTHS, params.sees_ahead)) not in plans:
            plans[lengths] = (batch.last_keys(params) + 1).view(torch.uint32)
        # XQA follows the strides of the cache, but assumes that all else is contiguous.
        queries = qkv.view(len(qkv), -1, heads.size)[:, : heads.query].contiguous()
        keys_and_values = cache.data.chunk(2, 2)
        out: Tensor = self._decode(
            queries, keys_and_values, self._workspace, plans[key], plans[lengths],
            max_seq_len=group.shape[1] * BLOCK_SIZE, bmm1_scale=float(params.scale),
            sinks=params.sinks, kv_layout="NHD", enable_pdl=False,
        )  # fmt: skip
        return out.flatten(1)
