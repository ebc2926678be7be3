"""A folder as transformers and the quantizers save it."""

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
from shardline_shard.weights.fp8 import Fp8
from shardline_shard.weights.gptq import Gptq
from shardline_shard.weights.mxfp4 import Mxfp4
from shardline_shard.weights.safetensors import folder_entries
from shardline_shard.weights.types import QuantizedWeight, Weight


class Format(Protocol):
    name: str

    def read(self, part: Slice) -> QuantizedWeight: ...


_FORMATS: dict[str, Callable[[Config, TensorFiles], Format]] = {
    kind.name: kind for kind in (Gptq, Awq, CompressedTensors, Fp8, Mxfp4)
}
_KV_SCALES = [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale"), ("kv_scale",) * 2]


class Folder(Checkpoint):
    def __init__(self, folder: Path, config: Config, prefixes: Iterable[str]) -> None:
        self.files = TensorFiles(folder, folder_entries(folder), prefixes)
        self._config, self._format = config, quantized_format(config, self.files)
        self.quantization = self._format.name if self._format else ""

    def has(self, name: str) -> bool:
        return name in self.files or f"{name}.weight" in self.files or self.is_quantized(name)

    def is_quantized(self, module: str) -> bool:
        """By its tensors, as the configs' skip lists are ambiguous."""
        weight = self.files.entries.get(f"{module}.weight")
        return (weight is not None and weight.dtype == "F8_E4M3") or any(
            module + suffix in self.files for suffix in (".qweight", ".weight_packed", "_blocks")
        )

    def is_known_extra(self, name: str) -> bool:
        return is_known_extra(name, self.files, self._config, bool(self.quantization))

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.files.read(name, shape)

    def matrix(self, part: Slice) -> Weight:
        if self.is_quantized(part.module):
            if self._format is None:
                raise LoadError(
                    f"{self.files.path} has quantized tensors but no `quantization_config` in "
                    "config.json and no quantize_config.json; restore the quantizer's config"
                )
            return self._format.read(part)
        shape = part.shape[::-1] if part.transposed else part.shape
        if part.expert:
            whole = self.files.read(part.module, (part.expert[1], *shape))[part.expert[0]]
        else:
            whole = self.files.read(f"{part.module}.weight", shape)
        whole = whole.T if part.transposed else whole
        return whole[part.rows.start : part.rows.stop, part.columns.start : part.columns.stop]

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


def quantized_format(model: Config, files: TensorFiles) -> Format | None:
    config = model.section("quantization_config")
    for name in ("quantize_config.json", "quant_config.json"):
        if is_present(files.path / name):
            beside = Config.read(files.path / name)
            source = config.source if config.values else beside.source
            config = Config(beside.values | config.values, source)
    if not config.values and "gptq_bits" not in files:
        # A copy that was converted back to floats may still have this file.
        only_floats = files.entries and all(e.dtype in FLOATS for e in files.entries.values())
        if not only_floats and is_present(path := files.path / "hf_quant_config.json"):
            modelopt = Config.read(path).section("quantization")
            if algorithm := modelopt.find(str, "quant_algo"):
                raise modelopt.error(
                    f"ModelOpt's {algorithm} is not supported, only {', '.join(_FORMATS)}"
                )
        return None
    implied = "awq" if "zero_point" in config.values else "gptq"
    method = (config.find(str, "quant_method", "method") or implied).lower()
    if method not in _FORMATS:
        raise config.error(f"quantization {method!r} is not supported, only {', '.join(_FORMATS)}")
    return _FORMATS[method](config, files)
