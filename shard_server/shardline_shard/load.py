"""From a folder and a few options to a decoder that is ready to run."""

import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

import torch

from shardline_shard import machine, ops
from shardline_shard.errors import LoadError
from shardline_shard.model.builder import Builder
from shardline_shard.model.families import read_spec
from shardline_shard.model.loaded import Model
from shardline_shard.model.share import Share
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.config import Config

_BITS: dict[str | None, Literal[4, 8]] = {"int4": 4, "int8": 8}


def load(
    folder: Path,
    dtype: str = "auto",
    quantize: str | None = None,
    kernels: str = "auto",
    threads: int = 1,
    rank: int = 0,
    proportions: tuple[float, ...] = (1,),
    progress: Callable[[range], Iterable[int]] = iter,
    device_index: int = 0,
) -> Model:
    config = Config.read(folder / "config.json")
    spec = read_spec(config)
    checkpoint = Checkpoint(folder, config, spec.names.prefix, dtype)
    chosen, device = ops.choose(kernels, dtype, device_index)
    if chosen == "cuda" and dtype == "auto" and checkpoint.dtype == torch.float32:
        checkpoint.dtype = torch.float16
    stored, bits = checkpoint.format.name if checkpoint.format else None, _BITS.get(quantize)
    if quantize and quantize != stored and (stored or not bits):
        raise LoadError(
            f"--quantize {quantize} does not fit {folder}, which holds {stored or 'float'} "
            "weights; leave the flag out"
        )
    share = Share.of(spec, rank, proportions)
    needed = checkpoint.loaded_bytes(bits) * len(share.mlp) / spec.mlp_size
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else machine.free_memory()
    if needed > free:
        smaller = "" if stored or bits == 4 else "pass --quantize int4, "
        raise LoadError(
            f"the weights need {needed / 1e6:,.0f} MB of memory and {free / 1e6:,.0f} MB is free; "
            f"{smaller}choose a smaller model or free some memory"
        )
    backend = ops.create(chosen, device, checkpoint.dtype, threads)
    decoder = Builder(backend, spec, checkpoint, bits, share).decoder(progress)
    machine.release_freed_memory()
    quantization = quantize or stored or ""
    settings = json.dumps([config.values, str(checkpoint.dtype), quantization], sort_keys=True)
    fingerprint = hashlib.sha256(checkpoint.files.digest() + settings.encode()).hexdigest()[:16]
    # Half precision even beside bfloat16 weights: it has three more bits, and range enough.
    kv_dtype = torch.float32 if checkpoint.dtype == torch.float32 and not bits else torch.float16
    if chosen == "cuda":
        kv_dtype = checkpoint.dtype
    model = Model(decoder, checkpoint.dtype, kv_dtype, quantization, rank, proportions, fingerprint)
    if chosen == "cuda":
        from shardline_shard.ops.cuda.self_check import self_check

        self_check(model, strict=kernels == "cuda")
    return model
