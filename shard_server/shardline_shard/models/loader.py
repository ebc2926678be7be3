"""Loads one shard's part of a model, from a folder or a GGUF file."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from shardline_shard import ops
from shardline_shard.common import machine
from shardline_shard.common.errors import LoadError
from shardline_shard.layers.latent_attention import LatentAttentionSpec
from shardline_shard.layers.partition import Partition
from shardline_shard.layers.quantizing import Quantizer
from shardline_shard.models.calibration import Calibration
from shardline_shard.models.calibration_text import calibration_tokens
from shardline_shard.models.decoder import load_decoder
from shardline_shard.models.families import read_spec
from shardline_shard.models.loaded import Model
from shardline_shard.models.spec import ModelSpec
from shardline_shard.ops.interface import CudaSettings, KvFormat
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.weights.cache import CacheSettings, WeightCache
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.config import MAX_CONTEXT, Config
from shardline_shard.weights.files import TensorFiles
from shardline_shard.weights.folder import Folder, quantized_format
from shardline_shard.weights.gguf import Gguf
from shardline_shard.weights.gguf.config import model_config
from shardline_shard.weights.gguf.files import open_gguf
from shardline_shard.weights.scan import scan
from shardline_shard.weights.vocabulary import tokenizer_digest

_BITS: dict[str | None, Literal[4, 8]] = {"int4": 4, "int8": 8}
_CACHE_MARGIN_BYTES = 1 << 20  # for the headers of its files

log = logging.getLogger(__name__)


def check_config(path: Path) -> None:
    """Raises every LoadError that config.json or the GGUF headers show, without any weights."""
    if path.is_file():
        read_spec(model_config(*open_gguf(path, headers_only=True), headers_only=True))
        return
    config = Config.read(path / "config.json")
    read_spec(config)
    quantized_format(config, TensorFiles(path, []))


def open_checkpoint(path: Path) -> tuple[Config, ModelSpec, Checkpoint]:
    if path.is_file():
        gguf = Gguf(path)
        return gguf.config, read_spec(gguf.config), gguf
    config = Config.read(path / "config.json")
    spec = read_spec(config)
    return config, spec, Folder(path, config, spec.prefixes)


def has_fp8_weights(checkpoint: Checkpoint) -> bool:
    """Decided from the tensors, as a compressed-tensors checkpoint may hold integers or FP8."""
    entries = checkpoint.files.entries.values()
    return any(entry.dtype == "F8_E4M3" and entry.key.endswith(".weight") for entry in entries)


def _with_linear_rope(config: Config, spec: ModelSpec, factor: float) -> Config:
    """With linear RoPE scaling in place of the checkpoint's own."""
    if not any(layer.rope for layer in spec.attentions):
        raise LoadError(f"--rope-scaling needs RoPE, which {spec.architecture} does not have")
    nested = "text_config" in config.values
    text = config.section("text_config") if nested else config
    context = int(text.size("max_position_embeddings", default=spec.context_length) * factor)
    if context > MAX_CONTEXT:
        raise LoadError(f"--rope-factor {factor:g} makes the context pass {MAX_CONTEXT:,} tokens")
    linear = {"rope_type": "linear", "factor": factor}
    values = text.values | {
        "rope_scaling": text.section("rope_parameters").values | linear,
        "max_position_embeddings": context,
    }
    return Config(config.values | {"text_config": values} if nested else values, config.source)


def _warn_of_an_unused_head(spec: ModelSpec, files: TensorFiles) -> None:
    head, embedding = f"{spec.vocab.head}.weight", f"{spec.vocab.embedding}.weight"
    unused = head in files and head not in files.names_read and embedding in files
    if unused and files.checksums[head] != files.checksums[embedding]:
        log.warning(
            "%s differs from the embedding, and is ignored because of `tie_word_embeddings`; "
            "set that to false in config.json if the head was trained on its own",
            head,
        )


def load(
    path: Path,
    dtype: str = "auto",
    quantize: str | None = None,
    kernels: str = "auto",
    threads: int = 1,
    rank: int = 0,
    proportions: tuple[float, ...] = (1,),
    progress: Callable[[range], Iterable[int]] = iter,
    device_index: int = 0,
    kv_cache_dtype: str = "auto",
    rope_factor: float | None = None,
    cuda_settings: CudaSettings = ops.DEFAULT_SETTINGS,
    weight_cache: CacheSettings | None = None,
    text_only: bool = False,
) -> Model:
    """The options are the shard's flags. All that can be refused is, before the slow part."""
    config, spec, checkpoint = open_checkpoint(path)
    if rope_factor:
        config = _with_linear_rope(config, spec, rope_factor)
        spec = read_spec(config)
    if kv_cache_dtype == "int4" and any(spec.layers(LatentAttentionSpec)):
        raise LoadError(
            f"--kv-cache-dtype int4 does not fit {spec.architecture}, whose cache is already "
            "compressed; use int8 or fp8_e4m3fn"
        )
    backend_name, device = ops.choose(kernels, dtype, device_index)
    float_dtype: torch.dtype = (
        checkpoint.stored_dtype() if dtype == "auto" else getattr(torch, dtype)
    )
    if backend_name == "cuda" and dtype == "auto" and float_dtype == torch.float32:
        float_dtype = torch.float16
    if quantize == "fp8" and not checkpoint.quantization:
        log.warning("--quantize fp8 on float weights runs as int8, which has the same size")
        quantize = "int8"
    stored, bits = checkpoint.quantization, _BITS.get(quantize)
    # int8 also suits what a quantizer left in floats, which is mostly the embedding and the head.
    if quantize not in (None, stored, "int8") and (stored or not bits):
        raise LoadError(
            f"--quantize {quantize} does not fit {path}, which holds {stored or 'float'} "
            "weights; leave the flag out"
        )
    partition = Partition(rank, proportions)
    backend = ops.create(backend_name, device, float_dtype, threads, cuda_settings)
    if cuda_settings.fp8_activations and not has_fp8_weights(checkpoint):
        raise LoadError(
            f"--fp8-activations needs FP8 weights, and {path} holds {stored or 'float'} weights "
            "that are not FP8; leave the flag out"
        )
    load_decoder(spec, checkpoint, ReferenceOps(), torch.float32, partition, dry_run=True)
    checkpoint.check_all_read()

    needed = checkpoint.loaded_bytes(bits + 1 if bits else 8 * float_dtype.itemsize)
    share = proportions[rank] / sum(proportions)
    needed = int(needed * share)
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else machine.free_memory()
    if needed > free:
        smaller = "" if stored or bits == 4 else "pass --quantize int4, "
        raise LoadError(
            f"the weights need {needed / 1e6:,.0f} MB of memory and {free / 1e6:,.0f} MB is free; "
            f"{smaller}choose a smaller model or free some memory"
        )
    digest = scan(checkpoint.files, threads)
    _warn_of_an_unused_head(spec, checkpoint.files)
    cache = input_rms = None
    if bits and weight_cache and not stored:
        identity = [digest.hex(), tokenizer_digest(path), config.values, bits, backend.name]
        tables = int(2 * spec.vocab_size * spec.hidden_size * share)  # which have more bits
        size = needed + tables + _CACHE_MARGIN_BYTES
        key = json.dumps([*identity, rank, proportions])
        cache = WeightCache(weight_cache, key, size, checkpoint.files.check_unchanged)
    if bits == 4:
        # A back end of its own, so that the float weights share no memory with those that stay.
        create_ops = partial(ops.create, "cpu", device, float_dtype, threads)
        tokens = partial(
            calibration_tokens, path, spec.vocab_size, config.values.get("bos_token_id")
        )
        input_rms = Calibration(
            spec,
            checkpoint,
            create_ops if backend_name == "cpu" else partial(ReferenceOps, device),
            tokens,
        ).input_rms
    quantizer = Quantizer(backend, threads, input_rms, cache) if bits else None
    decoder = load_decoder(
        spec, checkpoint, backend, float_dtype, partition, quantizer, progress=progress
    )
    checkpoint.files.check_unchanged()
    machine.release_freed_memory()

    quantization = f"{stored} and int8" if stored and bits else quantize or stored
    switches = [key for key in ("deterministic", "fp8_activations") if getattr(cuda_settings, key)]
    settings = json.dumps(
        [config.values, str(float_dtype), quantization, kv_cache_dtype, *switches], sort_keys=True
    )
    fingerprint = hashlib.sha256(digest + settings.encode()).hexdigest()[:16]
    if kv_cache_dtype == "auto":
        as_weights = backend_name == "cuda" or (float_dtype == torch.float32 and not bits)
        kv_cache_dtype = (
            str(float_dtype).removeprefix("torch.") if as_weights else backend.compact_kv_type
        )
    kv_format = KvFormat.of(kv_cache_dtype, spec.head_size_divisor)
    return Model(
        decoder, float_dtype, kv_format, quantization, checkpoint, partition, fingerprint,
        cuda_settings.deterministic,
    )  # fmt: skip
