"""Loads one shard's part of a pooling model."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from shardline_proto import pooling_files
from shardline_proto.pooling_files import ENCODER_TYPES, Pooling
from shardline_proto.text_files import FileError
from shardline_shard.common.errors import LoadError
from shardline_shard.layers.loader import NormSpec
from shardline_shard.layers.lora_targets import LoraTargets
from shardline_shard.layers.partition import Partition
from shardline_shard.models import loader as decoders
from shardline_shard.models.families import read_spec
from shardline_shard.models.loading import Loading
from shardline_shard.models.pooling.encoder import Encoder, EncoderLoader, load_encoder
from shardline_shard.models.pooling.head import Dense, DenseModule, Head
from shardline_shard.models.pooling.loaded import PoolingModel
from shardline_shard.models.pooling.spec import EncoderSpec, read_encoder_spec
from shardline_shard.models.spec import ModelSpec
from shardline_shard.ops import DEFAULT_SETTINGS
from shardline_shard.ops.interface import CudaSettings
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.weights.cache import CacheSettings
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import TensorFiles
from shardline_shard.weights.folder import Folder, quantized_format

# The heads that a model was pretrained with, and a classifier that --task embed leaves out.
_UNUSED_HEADS = ("pooler", "cls", "lm_head", "classifier")


def read_pooling(path: Path, task: str) -> Pooling | None:
    """None if the model is to generate."""
    try:
        return pooling_files.read(path, task)
    except FileError as error:
        raise LoadError(str(error)) from None


def check_config(path: Path, pooling: Pooling) -> None:
    """Raises every LoadError that the config files show, without any weights."""
    if path.is_file():
        decoders.check_config(path)
        return
    config, spec = _read_config(path)
    quantized_format(config, TensorFiles(path, []))
    _dense_modules(path, pooling, spec.hidden_size)


def load(path: Path, pooling: Pooling, **options: Any) -> PoolingModel:
    """Takes the options of `models.loader.load`."""
    config, spec, checkpoint = _open(path)
    for module in _UNUSED_HEADS:
        checkpoint.ignore(module)
    # The head is read first, so that the checks of the checkpoint cover its tensors.
    layers = _classifier(checkpoint, spec, len(pooling.labels)) if pooling.labels else []
    identity = hashlib.sha256(repr((pooling.task, pooling.modes)).encode())
    for dense in _dense_modules(path, pooling, spec.hidden_size):
        layer, digest = dense.read()
        layers.append(layer)
        identity.update(digest + repr((layer.activation, layer.shortcut is None)).encode())
    size = len(layers[-1].weight) if layers else len(pooling.modes) * spec.hidden_size
    deterministic = options.get("cuda_settings", DEFAULT_SETTINGS).deterministic

    if isinstance(spec, EncoderSpec):
        encoder, loading, partition = _load_encoder(path, config, spec, checkpoint, **options)
        return PoolingModel(
            encoder, pooling, Head(encoder.ops, layers), size, loading.dtype, loading.quantization,
            partition, loading.finish(identity.hexdigest(), encoder.exact), deterministic,
        )  # fmt: skip
    options["text_only"] = True
    model = decoders.load(path, **options, opened=(config, spec, checkpoint))
    identity.update(model.fingerprint.encode())
    return PoolingModel(
        model, pooling, Head(model.decoder.ops, layers), size, model.dtype, model.quantization,
        model.partition, identity.hexdigest()[:16], deterministic,
        padding_id=_padding_id(config) if pooling.labels else None,
    )  # fmt: skip


def _read_config(folder: Path) -> tuple[Config, EncoderSpec | ModelSpec]:
    config = Config.read(folder / "config.json")
    if config.get("model_type", "") in ENCODER_TYPES:
        return config, read_encoder_spec(config)
    # No logits are needed, and a head that is tied needs no tensor and no memory.
    values = config.values | {"architectures": None, "tie_word_embeddings": True}
    config = Config(values, config.source)
    try:
        return config, read_spec(config)
    except LoadError as error:
        if "`model_type`" not in str(error):
            raise
        raise LoadError(f"{error}, and the encoders {', '.join(ENCODER_TYPES)}") from None


def _open(path: Path) -> tuple[Config, EncoderSpec | ModelSpec, Checkpoint]:
    if path.is_file():
        return decoders.open_checkpoint(path)
    config, spec = _read_config(path)
    prefixes = (spec.prefix,) if isinstance(spec, EncoderSpec) else spec.prefixes
    return config, spec, Folder(path, config, prefixes)


def _dense_modules(path: Path, pooling: Pooling, hidden_size: int) -> list[DenseModule]:
    modules, width = [], len(pooling.modes) * hidden_size
    for folder in pooling.dense:
        modules.append(DenseModule.of(path / folder, width))
        width = modules[-1].shape[0]
    return modules


def _classifier(checkpoint: Checkpoint, spec: EncoderSpec | ModelSpec, labels: int) -> list[Dense]:
    width = spec.hidden_size
    if isinstance(spec, ModelSpec):
        return [Dense.read(checkpoint, "score", (labels, width), checkpoint.has("score.bias"))]
    first, last = spec.classifier
    return [
        Dense.read(checkpoint, first, (width, width), activation="tanh"),
        Dense.read(checkpoint, last, (labels, width)),
    ]


def _padding_id(config: Config) -> int | None:
    text = config.section("text_config") if "text_config" in config.values else config
    return text.find(int, "pad_token_id")


def _load_encoder(
    path: Path,
    config: Config,
    spec: EncoderSpec,
    checkpoint: Checkpoint,
    *,
    dtype: str = "auto",
    quantize: str | None = None,
    kernels: str = "auto",
    threads: int = 1,
    rank: int = 0,
    proportions: tuple[float, ...] = (1,),
    progress: Callable[[range], Iterable[int]] = iter,
    device_index: int = 0,
    cuda_settings: CudaSettings = DEFAULT_SETTINGS,
    weight_cache: CacheSettings | None = None,
    rope_factor: float | None = None,
    kv_cache_dtype: str = "auto",  # an encoder has no cache and no tower, so these change nothing
    text_only: bool = False,
) -> tuple[Encoder, Loading, Partition]:
    if rope_factor:
        raise LoadError(f"--rope-scaling needs RoPE, which {spec.architecture} does not have")
    if quantize == "int4":
        raise LoadError(f"--quantize int4 does not fit a {spec.architecture} encoder; use int8")
    partition = Partition(rank, proportions)
    loading = Loading(
        path, config, checkpoint, dtype, quantize, kernels, threads, partition, device_index,
        cuda_settings,
    )  # fmt: skip
    common = partition, NormSpec(spec.norm_eps), LoraTargets()
    dry_run = EncoderLoader(ReferenceOps(), checkpoint, torch.float32, None, *common, dry_run=True)
    load_encoder(spec, dry_run)
    loading.verify(fewest_bits=8)
    quantizer = loading.quantizer(weight_cache, spec.vocab_size * spec.hidden_size)
    exact = dtype == "float32" and not quantizer
    loader = EncoderLoader(loading.ops, checkpoint, loading.dtype, quantizer, *common, exact=exact)
    return load_encoder(spec, loader, progress), loading, partition
