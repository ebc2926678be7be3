"""From a folder and a few options to a decoder that is ready to run."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from shardline_shard import machine, ops
from shardline_shard.errors import LoadError
from shardline_shard.model.builder import Builder
from shardline_shard.model.decoder import Decoder
from shardline_shard.model.families import read_spec
from shardline_shard.model.share import Share
from shardline_shard.ops.interface import BLOCK_SIZE
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.config import Config

_BITS: dict[str | None, Literal[4, 8]] = {"int4": 4, "int8": 8}


@dataclass(frozen=True)
class Model:
    decoder: Decoder[Any]
    dtype: torch.dtype
    quantization: str
    rank: int
    proportions: tuple[float, ...]  # of all the shards
    fingerprint: str  # equal on shards that hold parts of the same model

    @property
    def kv_dtype(self) -> torch.dtype:
        # Half precision even beside bfloat16 weights: it has three more bits, and range enough.
        exact = self.dtype == torch.float32 and self.quantization not in _BITS
        return torch.float32 if exact else torch.float16

    @property
    def block_bytes(self) -> int:
        heads = self.decoder.heads
        values = len(self.decoder.layers) * 2 * heads.kv * (heads.size + -heads.size % 16)
        return values * BLOCK_SIZE * self.kv_dtype.itemsize


def load(
    folder: Path,
    dtype: str = "auto",
    quantize: str | None = None,
    kernels: str = "auto",
    threads: int = 1,
    rank: int = 0,
    proportions: tuple[float, ...] = (1,),
    progress: Callable[[range], Iterable[int]] = iter,
) -> Model:
    config = Config.read(folder / "config.json")
    spec = read_spec(config)
    checkpoint = Checkpoint(folder, config, spec.names.prefix, dtype)
    stored, bits = checkpoint.format.name if checkpoint.format else None, _BITS.get(quantize)
    if quantize and quantize != stored and (stored or not bits):
        raise LoadError(
            f"--quantize {quantize} does not fit {folder}, which holds {stored or 'float'} "
            "weights; leave the flag out"
        )
    share = Share.of(spec, rank, proportions)
    needed = checkpoint.loaded_bytes(bits) * len(share.mlp) / spec.mlp_size
    free = machine.free_memory()
    if needed > free:
        smaller = "" if stored or bits == 4 else "pass --quantize int4, "
        raise LoadError(
            f"the weights need {needed / 1e6:,.0f} MB of memory and {free / 1e6:,.0f} MB is free; "
            f"{smaller}choose a smaller model or free some memory"
        )
    backend = ops.select(kernels, threads)
    decoder = Builder(backend, spec, checkpoint, bits, share).decoder(progress)
    machine.release_freed_memory()
    quantization = quantize or stored or ""
    settings = json.dumps([config.values, str(checkpoint.dtype), quantization], sort_keys=True)
    fingerprint = hashlib.sha256(checkpoint.files.digest() + settings.encode()).hexdigest()[:16]
    return Model(decoder, checkpoint.dtype, quantization, rank, proportions, fingerprint)
