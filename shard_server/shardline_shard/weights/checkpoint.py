"""One reader over all formats: a layer asks for its own slice, and never learns the format."""

import math
from pathlib import Path

import torch
from torch import Tensor

from shardline_shard.errors import LoadError
from shardline_shard.weights.awq import Awq
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import TensorFiles
from shardline_shard.weights.gptq import Gptq
from shardline_shard.weights.types import Weight

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_FORMATS: dict[str, type[Gptq | Awq]] = {"gptq": Gptq, "awq": Awq}


class Checkpoint:
    def __init__(self, folder: Path, config: Config, prefix: str, dtype: str = "auto") -> None:
        self.files = TensorFiles(folder, prefix)
        self.format = _quantized_format(config, self.files)
        self.dtype: torch.dtype = self._stored_dtype() if dtype == "auto" else getattr(torch, dtype)

    def _stored_dtype(self) -> torch.dtype:
        weights = [
            entry
            for name, entry in self.files.entries.items()
            if name.endswith(".weight") and entry.dtype in _FLOATS
        ]
        if not weights:
            raise LoadError(f"{self.files.folder} has no float weights; it is not a whole model")
        return _FLOATS[max(weights, key=lambda entry: math.prod(entry.shape)).dtype]

    def loaded_bytes(self, bits: int | None) -> int:
        """About how much memory the weights take, with float ones quantized to `bits`."""
        per_weight = (bits + 1) / 8 if bits else self.dtype.itemsize
        return int(
            sum(
                math.prod(entry.shape) * (per_weight if name.endswith(".weight") else 4)
                for name, entry in self.files.entries.items()
                if name.endswith((".weight", ".qweight", ".scales"))
            )
        )

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self.files or f"{module}.qweight" in self.files

    def vector(self, name: str, size: int, part: range | None = None) -> Tensor:
        return self._float(name, (size,), part or range(size)).to(torch.float32, copy=True)

    def matrix(
        self, module: str, shape: tuple[int, int], rows: range, columns: range, transposed: bool
    ) -> Weight:
        """[rows, columns] of a weight [outputs, inputs]; a float one keeps its stored type."""
        if f"{module}.qweight" not in self.files:
            if transposed:
                return self._float(f"{module}.weight", shape[::-1], columns, rows).T
            return self._float(f"{module}.weight", shape, rows, columns)
        if self.format is None:
            raise LoadError(
                f"{self.files.folder} has quantized tensors but no `quantization_config` in "
                "config.json and no quantize_config.json; restore the quantizer's config"
            )
        for part in ("qweight", "qzeros"):
            if (entry := self.files.entry(f"{module}.{part}")).dtype != "I32":
                raise LoadError(f"{entry.file}: {entry.key} must be I32, not {entry.dtype}")
        return self.format.read(module, shape, rows, columns)

    def _float(self, name: str, shape: tuple[int, ...], *parts: range) -> Tensor:
        if (entry := self.files.entry(name)).dtype not in _FLOATS:
            raise LoadError(f"{entry.file}: {entry.key} is {entry.dtype}, not F32, F16 or BF16")
        return self.files.read(name, shape, *parts)


def _quantized_format(model: Config, files: TensorFiles) -> Gptq | Awq | None:
    config = model.section("quantization_config")
    for name in ("quantize_config.json", "quant_config.json"):
        if (files.folder / name).is_file():
            beside = Config.read(files.folder / name)
            source = config.source if config.values else beside.source
            config = Config(beside.values | config.values, source)
    if not config.values and "gptq_bits" not in files:
        return None
    implied = "awq" if "zero_point" in config.values else "gptq"
    method = (config.find(str, "quant_method", "method") or implied).lower()
    if method not in _FORMATS:
        raise config.error(f"quantization {method!r} is not supported, only gptq and awq")
    return _FORMATS[method](config, files)
