"""FlashInfer 0.7's `xqa_batch_decode_with_kv_cache`, as a kernel that a graph can capture.

It demands what that function's documentation does, and what its kernel assumes without a check.
"""

import importlib.machinery
import importlib.util
from types import SimpleNamespace

import torch

from support.simulated_cuda import runtime

_SEMAPHORE_BYTES = 8 << 20


def module():
    """What `import flashinfer` should give."""
    library = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("flashinfer", None))
    library.__version__ = "0.7.2"
    library.decode = SimpleNamespace(xqa_batch_decode_with_kv_cache=decode)
    return library


def decode(
    query, kv_cache, workspace_buffer, block_tables, seq_lens, max_seq_len, bmm1_scale=1.0,
    sinks=None, kv_layout="NHD", enable_pdl=None,
):  # fmt: skip
    keys, values = kv_cache
    (rows, heads, size), (_, page_size, kv_heads, _) = query.shape, keys.shape
    assert torch.cuda.get_device_capability(query.device)[0] in (9, 10, 12)
    assert kv_layout == "NHD" and page_size in (16, 32, 64, 128)
    assert size % 16 == 0 and 16 <= size <= 512 and heads % kv_heads == 0
    assert query.dtype == keys.dtype == values.dtype in (torch.float16, torch.bfloat16)
    assert (keys.shape, keys.stride()) == (values.shape, values.stride())
    assert keys.shape[3] == size and keys.stride(3) == 1
    assert all(stride % size == 0 for stride in keys.stride()[:3])
    assert block_tables.dtype == torch.int32 and block_tables.dim() == 2
    assert len(block_tables) == rows and max_seq_len <= block_tables.shape[1] * page_size
    assert seq_lens.dtype == torch.uint32 and seq_lens.shape == (rows,)
    assert workspace_buffer.nbytes > _SEMAPHORE_BYTES and isinstance(bmm1_scale, float)
    assert sinks is None or (sinks.dtype == torch.float32 and sinks.numel() == heads)
    out = torch.empty_like(query)
    by_pointer = [out, query, workspace_buffer, block_tables, seq_lens]
    by_pointer += [] if sinks is None else [sinks]
    assert all(x.is_contiguous() and x.device == keys.device for x in by_pointer)
    tensors = [x.host_values for x in (keys, values, *by_pointer)]
    runtime.machine.launch(query.gpu, _kernel, bmm1_scale, *tensors)
    return out


def _kernel(scale, keys, values, out, query, workspace, tables, lengths, sinks=None):
    assert not workspace[:1024].any(), "the semaphores must start at 0"
    runtime.machine.counts["xqa"] += 1
    group, page_size = query.shape[1] // keys.shape[2], keys.shape[1]
    for row, length in enumerate(lengths.tolist()):
        pages = tables[row, : -(-length // page_size)]
        k, v = (
            x[pages].flatten(0, 1)[:length].float().repeat_interleave(group, 1)
            for x in (keys, values)
        )
        scores = torch.einsum("hd,khd->hk", query[row].float(), k) * scale
        scores = scores if sinks is None else torch.cat([scores, sinks.view(-1, 1)], 1)
        out[row] = torch.einsum("hk,khd->hd", scores.softmax(1)[:, :length], v)
