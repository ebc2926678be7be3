"""Loads one shard's part of a model, from a folder or a GGUF file."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardline_shard import ops
from shardline_shard.common.errors import LoadError
from shardline_shard.layers.latent_attention import LatentAttentionSpec
from shardline_shard.layers.partition import Partition
from shardline_shard.models.calibration import Calibration
from shardline_shard.models.calibration_text import calibration_tokens
from shardline_shard.models.decoder import load_decoder
from shardline_shard.models.families import read_spec
from shardline_shard.models.loaded import Model
from shardline_shard.models.loading import Loading
from shardline_shard.models.spec import ModelSpec
from shardline_shard.models.vision import load_tower
from shardline_shard.ops.interface import CudaSettings, KvFormat, Ops
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.weights.cache import CacheSettings
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.config import MAX_CONTEXT, Config
from shardline_shard.weights.files import TensorFiles
from shardline_shard.weights.folder import Folder, quantized_format
from shardline_shard.weights.gguf import Gguf
from shardline_shard.weights.gguf.config import model_config
from shardline_shard.weights.gguf.files import open_gguf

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


def _with_linear_rope(config: Config, spec: ModelSpec, factor: float) -> Config:
    """With linear RoPE scaling in place of the checkpoint's own."""
    if not any(layer.rope for layer in spec.attentions):
        raise LoadError(f"--rope-scaling needs RoPE, which {spec.architecture} does not have")
    nested = "text_config" in config.values
    text = config.section("text_config") if nested else config
    context = int(text.size("max_position_embeddings", default=spec.context_length) * factor)
    if context > MAX_CONTEXT:
        raise LoadError(f"--rope-factor {factor:g} makes the context pass {MAX_CONTEXT:,} tokens")
    linear: dict[str, Any] = {"rope_type": "linear", "factor": factor}
    if spec.mrope_sections:
        linear["mrope_section"] = list(spec.mrope_sections)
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


def _calibration(
    path: Path,
    config: Config,
    spec: ModelSpec,
    checkpoint: Checkpoint,
    loading: Loading,
    threads: int,
) -> Calibration:
    # A back end of its own, so that the float weights share no memory with those that stay.
    create_ops: Callable[[], Ops[Any]] = partial(ReferenceOps, loading.ops.device)
    if loading.backend_name == "cpu":
        create_ops = partial(ops.create, "cpu", loading.ops.device, loading.dtype, threads)
    tokens = partial(calibration_tokens, path, spec.vocab_size, config.values.get("bos_token_id"))
    return Calibration(spec, checkpoint, create_ops, tokens)


def _kv_format(name: str, spec: ModelSpec, loading: Loading) -> KvFormat:
    if name == "auto":
        is_float32 = loading.dtype == torch.float32 and not loading.bits
        as_weights = loading.backend_name == "cuda" or is_float32
        name = (
            str(loading.dtype).removeprefix("torch.") if as_weights else loading.ops.compact_kv_type
        )
    return KvFormat.of(name, spec.head_size_divisor)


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
    opened: tuple[Config, ModelSpec, Checkpoint] | None = None,
) -> Model:
    """The options are the shard's flags. All that can be refused is, before the slow part.

    `opened` replaces `open_checkpoint(path)`, for a caller that uses the decoder without its head.
    """
    config, spec, checkpoint = opened or open_checkpoint(path)
    if rope_factor:
        config = _with_linear_rope(config, spec, rope_factor)
        spec = read_spec(config)
    if kv_cache_dtype == "int4" and any(spec.layers(LatentAttentionSpec)):
        raise LoadError(
            f"--kv-cache-dtype int4 does not fit {spec.architecture}, whose cache is already "
            "compressed; use int8 or fp8_e4m3fn"
        )
    partition = Partition(rank, proportions)
    loading = Loading(
        path, config, checkpoint, dtype, quantize, kernels, threads, partition, device_index,
        cuda_settings,
    )  # fmt: skip
    wants_tower = not text_only and not isinstance(checkpoint, Gguf)
    read_tower = partial(load_tower, path, config, checkpoint, spec.hidden_size)

    load_decoder(spec, checkpoint, ReferenceOps(), torch.float32, partition, dry_run=True)
    decoder_bytes = loading.bytes_read
    if wants_tower:
        read_tower(ReferenceOps(), torch.float32, dry_run=True)
    loading.verify(unsplit_bytes=loading.bytes_read - decoder_bytes)
    if not opened:
        _warn_of_an_unused_head(spec, checkpoint.files)

    input_rms = None
    if loading.bits == 4:
        input_rms = _calibration(path, config, spec, checkpoint, loading, threads).input_rms
    quantizer = loading.quantizer(weight_cache, spec.vocab_size * spec.hidden_size, input_rms)
    decoder = load_decoder(
        spec, checkpoint, loading.ops, loading.dtype, partition, quantizer, progress=progress
    )
    tower = read_tower(loading.ops, loading.dtype, quantizer) if wants_tower else None
    fingerprint = loading.finish(kv_cache_dtype, *["vision"] * bool(tower))
    return Model(
        decoder, loading.dtype, _kv_format(kv_cache_dtype, spec, loading), loading.quantization,
        checkpoint, partition, fingerprint, cuda_settings.deterministic, tower,
    )  # fmt: skip
