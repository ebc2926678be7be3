"""The steps that loading any kind of model takes, around the reading of its layers."""

import hashlib
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from shardline_shard import ops
from shardline_shard.common import machine
from shardline_shard.common.errors import LoadError
from shardline_shard.layers.partition import Partition
from shardline_shard.layers.quantizing import Quantizer
from shardline_shard.ops.interface import CudaSettings
from shardline_shard.weights.cache import CacheSettings, WeightCache
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.config import Config
from shardline_shard.weights.scan import scan
from shardline_shard.weights.vocabulary import tokenizer_digest

_BITS: dict[str | None, Literal[4, 8]] = {"int4": 4, "int8": 8}
_CACHE_MARGIN_BYTES = 1 << 20  # for the headers of its files

log = logging.getLogger(__name__)


def has_fp8_weights(checkpoint: Checkpoint) -> bool:
    """Decided from the tensors, as a compressed-tensors checkpoint may hold integers or FP8."""
    entries = checkpoint.files.entries.values()
    return any(entry.dtype == "F8_E4M3" and entry.key.endswith(".weight") for entry in entries)


class Loading:
    """Checks the flags against a checkpoint, and creates the back end.

    The caller then makes a dry run, calls `verify`, reads the layers with the `quantizer`, and
    calls `finish`. So all that can be refused is, before the slow part.
    """

    _digest: bytes  # of the weights, from `verify` on
    _needed_bytes: int

    def __init__(
        self,
        path: Path,
        config: Config,
        checkpoint: Checkpoint,
        dtype: str,
        quantize: str | None,
        kernels: str,
        threads: int,
        partition: Partition,
        device_index: int,
        cuda_settings: CudaSettings,
    ) -> None:
        self._path, self._config, self._checkpoint = path, config, checkpoint
        self._threads, self._partition, self._cuda_settings = threads, partition, cuda_settings
        self._share = partition.proportions[partition.rank] / sum(partition.proportions)
        self.backend_name, device = ops.choose(kernels, dtype, device_index)
        self.dtype: torch.dtype = (
            checkpoint.stored_dtype() if dtype == "auto" else getattr(torch, dtype)
        )
        if self.backend_name == "cuda" and dtype == "auto" and self.dtype == torch.float32:
            self.dtype = torch.float16
        stored = checkpoint.quantization
        if quantize == "fp8" and not stored:
            log.warning("--quantize fp8 on float weights runs as int8, which has the same size")
            quantize = "int8"
        self.bits = bits = _BITS.get(quantize)
        # int8 also suits what a quantizer left in floats, mostly the embedding and the head.
        if quantize not in (None, stored, "int8") and (stored or not bits):
            raise LoadError(
                f"--quantize {quantize} does not fit {path}, which holds {stored or 'float'} "
                "weights; leave the flag out"
            )
        self.quantization = f"{stored} and int8" if stored and bits else quantize or stored
        self.ops = ops.create(self.backend_name, device, self.dtype, threads, cuda_settings)
        if cuda_settings.fp8_activations and not has_fp8_weights(checkpoint):
            raise LoadError(
                f"--fp8-activations needs FP8 weights, and {path} holds {stored or 'float'} "
                "weights that are not FP8; leave the flag out"
            )

    @property
    def bytes_read(self) -> int:
        """The size in memory of the weights that the dry run has met so far, before any split."""
        return self._checkpoint.loaded_bytes(
            self.bits + 1 if self.bits else 8 * self.dtype.itemsize
        )

    def verify(self, fewest_bits: Literal[4, 8] = 4, unsplit_bytes: int = 0) -> None:
        """Refuses stray tensors, values that are not finite, and weights that would not fit.

        `fewest_bits` is what --quantize can reach for this model. `unsplit_bytes` are those of
        `bytes_read` that every shard holds whole.
        """
        checkpoint, bits, device = self._checkpoint, self.bits, self.ops.device
        checkpoint.check_all_read()
        split = self.bytes_read - unsplit_bytes
        self._needed_bytes = needed = int(split * self._share) + unsplit_bytes
        on_gpu = device.type == "cuda"
        free = torch.cuda.mem_get_info(device)[0] if on_gpu else machine.free_memory()
        if needed > free:
            is_smallest = checkpoint.quantization or bits == fewest_bits
            smaller = "" if is_smallest else f"pass --quantize int{fewest_bits}, "
            raise LoadError(
                f"the weights need {needed / 1e6:,.0f} MB of memory and {free / 1e6:,.0f} MB is "
                f"free; {smaller}choose a smaller model or free some memory"
            )
        self._digest = scan(checkpoint.files, self._threads)

    def quantizer(
        self,
        settings: CacheSettings | None,
        table_size: int,
        input_rms: Callable[[str], Tensor] | None = None,
    ) -> Quantizer | None:
        """`table_size` is the number of weights in the embedding."""
        if not self.bits:
            return None
        cache, checkpoint, partition = None, self._checkpoint, self._partition
        if settings and not checkpoint.quantization:
            source = [self._digest.hex(), tokenizer_digest(self._path), self._config.values]
            key = [*source, self.bits, self.ops.name, partition.rank, partition.proportions]
            tables = int(2 * table_size * self._share)  # which have more bits
            size = self._needed_bytes + tables + _CACHE_MARGIN_BYTES
            cache = WeightCache(settings, json.dumps(key), size, checkpoint.files.check_unchanged)
        return Quantizer(self.ops, self._threads, input_rms, cache)

    def finish(self, *options: object) -> str:
        """Gives the fingerprint. `options` are any others that change the model's results."""
        self._checkpoint.files.check_unchanged()
        machine.release_freed_memory()
        flags = ("deterministic", "fp8_activations")
        switches = [key for key in flags if getattr(self._cuda_settings, key)]
        settings = [self._config.values, str(self.dtype), self.quantization, *options, *switches]
        text = json.dumps(settings, sort_keys=True)
        return hashlib.sha256(self._digest + text.encode()).hexdigest()[:16]
