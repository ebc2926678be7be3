"""A checkpoint folder of safetensors files, as transformers and the quantizers save it."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from shardline_proto.checkpoint_files import is_present
from shardline_shard.common.errors import LoadError
from shardline_shard.weights.awq import Awq
from shardline_shard.weights.checkpoint import Checkpoint, Slice
from shardline_shard.weights.compressed import CompressedTensors
from shardline_shard.weights.config import Config
from shardline_shard.weights.extras import is_known_extra
from shardline_shard.weights.files import FLOATS, TensorFiles
from shardline_shard.weights.fp8 import FbgemmFp8, Fp8
from shardline_shard.weights.gptq import Gptq
from shardline_shard.weights.modelopt import ModelOpt
from shardline_shard.weights.mxfp4 import Mxfp4
from shardline_shard.weights.safetensors import folder_entries
from shardline_shard.weights.types import QuantizedWeight, Weight


class QuantizedFormat(Protocol):
    """Reads one quantization method. Its constructor refuses settings that it does not support."""

    name: str  # the `quant_method` in config.json

    def read(self, slice_: Slice) -> QuantizedWeight: ...


_FORMATS: dict[str, Callable[[Config, TensorFiles], QuantizedFormat]] = {
    kind.name: kind for kind in (Gptq, Awq, CompressedTensors, ModelOpt, Fp8, FbgemmFp8, Mxfp4)
}
# Keys that give the method away, where the config does not name it.
_IMPLIED = {
    "quant_algo": ModelOpt.name,
    "quantization": ModelOpt.name,
    "config_groups": CompressedTensors.name,
    "zero_point": Awq.name,
}
# The names that different writers give to the FP8 key and value scales.
_KV_SCALES = [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale"), ("kv_scale",) * 2]


class Folder(Checkpoint):
    def __init__(self, folder: Path, config: Config, prefixes: Iterable[str]) -> None:
        self.files = TensorFiles(folder, folder_entries(folder), prefixes)
        self._config, self._format = config, quantized_format(config, self.files)
        self.quantization = self._format.name if self._format else ""

    def has(self, name: str) -> bool:
        return name in self.files or f"{name}.weight" in self.files or self.is_quantized(name)

    def is_quantized(self, module: str) -> bool:
        """Decided from the tensors, because the configs' lists of skipped modules are ambiguous."""
        weight = self.files.entries.get(f"{module}.weight")
        return (weight is not None and weight.dtype in ("F8_E4M3", "I8", "U8")) or any(
            module + suffix in self.files for suffix in (".qweight", ".weight_packed", "_blocks")
        )

    def is_known_extra(self, name: str) -> bool:
        return is_known_extra(name, self.files, self._config, bool(self.quantization))

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.files.read(name, shape)

    def matrix(self, slice_: Slice) -> Weight:
        if self.is_quantized(slice_.module):
            if self._format is None:
                raise LoadError(
                    f"{self.files.path} has quantized tensors but no `quantization_config` in "
                    "config.json and no quantize_config.json; restore the quantizer's config"
                )
            return self._format.read(slice_)
        shape = slice_.shape[::-1] if slice_.transposed else slice_.shape
        if slice_.expert:
            whole = self.files.read(slice_.module, (slice_.expert[1], *shape))[slice_.expert[0]]
        else:
            whole = self.files.read(f"{slice_.module}.weight", shape)
        whole = whole.T if slice_.transposed else whole
        rows, columns = slice_.rows, slice_.columns
        return whole[rows.start : rows.stop, columns.start : columns.stop]

    def kv_scales(self, attention: str, heads: int) -> Tensor | None:
        def read(name: str) -> Tensor:
            entry = self.files.entry(f"{attention}.{name}")
            scales = self.files.read(f"{attention}.{name}", entry.shape).flatten().float()
            if (
                math.prod(entry.shape) not in (1, heads)
                or not (scales.isfinite() & (scales > 0)).all()
            ):
                raise LoadError(f"{entry.file}: {entry.key} must be 1 or {heads} positive numbers")
            return scales.expand(heads)

        names = next((n for n in _KV_SCALES if f"{attention}.{n[0]}" in self.files), None)
        return torch.stack([read(name) for name in names]) if names else None


def quantized_format(model: Config, files: TensorFiles) -> QuantizedFormat | None:
    """Chooses the reader from config.json and the quantizer's config file; None if all is float."""
    sections = [
        place.section(key)
        for place in (model, model.section("text_config"))
        for key in ("quantization_config", "compression_config")
    ]
    config = next((section for section in sections if section.values), sections[0])
    for name in ("quantize_config.json", "quant_config.json"):
        if is_present(files.path / name):
            from_file = Config.read(files.path / name)
            source = config.source if config.values else from_file.source
            config = Config(from_file.values | config.values, source)
    if not config.values and "gptq_bits" not in files:
        # A copy that was converted back to floats may still have this file.
        only_floats = files.entries and all(e.dtype in FLOATS for e in files.entries.values())
        if not only_floats and is_present(path := files.path / "hf_quant_config.json"):
            modelopt = Config.read(path)
            if modelopt.section("quantization").find(str, "quant_algo"):
                return ModelOpt(modelopt, files)
        return None
    implied = next((name for key, name in _IMPLIED.items() if key in config.values), "gptq")
    method = (config.find(str, "quant_method", "method") or implied).lower()
    if method.startswith("modelopt_"):  # as vLLM names ModelOpt's algorithms
        method = ModelOpt.name
    if method not in _FORMATS:
        raise config.error(f"quantization {method!r} is not supported, only {', '.join(_FORMATS)}")
    return _FORMATS[method](config, files)
