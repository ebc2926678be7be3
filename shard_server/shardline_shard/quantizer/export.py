"""The files of a GPTQ checkpoint."""

import json
import re
import shutil
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from shardline_proto.checkpoint_files import (
    TOKENIZER_FILES,
    TOOL_TEMPLATE,
    is_present,
    why_unreadable,
)
from shardline_shard.common.errors import LoadError
from shardline_shard.quantizer.solver import Grid
from shardline_shard.weights.bits import pack
from shardline_shard.weights.config import Config
from shardline_shard.weights.types import QuantizedWeight

_COPIED = [
    "generation_config.json", *TOKENIZER_FILES, "tokenizer_config.json",
    "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt",
    "chat_template.jinja", "chat_template.json", "preprocessor_config.json",
    "processor_config.json", TOOL_TEMPLATE,
]  # fmt: skip


def packed(weight: QuantizedWeight, grid: Grid) -> dict[str, Tensor]:
    zeros = weight.zeros - 1 if _layout(grid) == "gptq" else weight.zeros
    return {
        "qweight": pack(weight.codes, grid.bits).T,
        "qzeros": pack(zeros.T, grid.bits),
        "scales": weight.scales.T.half(),
        "g_idx": weight.groups.to(torch.int32),
    }


def _layout(grid: Grid) -> str:
    """GPTQModel refuses asymmetric weights in the older layout, unless it wrote them itself."""
    return "gptq" if grid.symmetric else "gptq_v2"


def write_settings(
    source: Path, config: Config, grid: Grid, target: Path, float_modules: Iterable[str]
) -> None:
    settings: dict[str, Any] = {
        "quant_method": "gptq",
        "checkpoint_format": _layout(grid),
        "bits": grid.bits,
        "group_size": grid.group_size,
        "sym": grid.symmetric,
        "desc_act": False,  # to a reader, this means that `g_idx` is in order
        "lm_head": False,
        "meta": {"quantizer": [f"shardline:{version('shardline')}"]},
    }
    if skipped := {f"-:{re.escape(module)}$": dict[str, Any]() for module in float_modules}:
        settings["dynamic"] = skipped
    _write_json(target / "config.json", config.values | {"quantization_config": settings})
    _write_json(target / "quantize_config.json", settings)
    for name in _COPIED:
        if is_present(source / name):
            if reason := why_unreadable(source / name):
                raise LoadError(reason)
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, target / name)


class WeightFiles:
    """Writes the safetensors files, with only one file's tensors in memory at a time."""

    def __init__(self, folder: Path, file_bytes: int) -> None:
        self._folder, self._file_bytes = folder, file_bytes
        self._held: dict[str, Tensor] = {}
        self._written: list[list[str]] = []
        self._held_bytes = self._total_bytes = 0

    def add(self, key: str, tensor: Tensor) -> None:
        if self._held and self._held_bytes + tensor.nbytes > self._file_bytes:
            self._flush()
        self._held[key] = tensor.cpu().contiguous()
        self._held_bytes += tensor.nbytes

    def finish(self) -> None:
        self._flush()
        count = len(self._written)
        places: dict[str, str] = {}
        for index, keys in enumerate(self._written):
            name = f"model-{index + 1:05}-of-{count:05}" if count > 1 else "model"
            file = (self._folder / str(index)).rename(self._folder / f"{name}.safetensors")
            shutil.copymode(self._folder / "config.json", file)  # the library makes it private
            places |= dict.fromkeys(keys, file.name)
        if count > 1:
            listing = {"metadata": {"total_size": self._total_bytes}, "weight_map": places}
            _write_json(self._folder / "model.safetensors.index.json", listing)

    def _flush(self) -> None:
        save_file(self._held, self._folder / str(len(self._written)), {"format": "pt"})
        self._written.append(list(self._held))
        self._total_bytes += self._held_bytes
        self._held, self._held_bytes = {}, 0


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")
