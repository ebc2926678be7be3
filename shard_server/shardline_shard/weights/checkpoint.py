"""One reader over all formats: a layer asks for its own slice, and never learns the format."""

import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_shard.common.errors import LoadError
from shardline_shard.weights.files import FLOATS, TensorFiles
from shardline_shard.weights.types import Weight


@dataclass(frozen=True)
class Slice:
    """[rows, columns] of a module's weight [outputs, inputs]."""

    module: str
    shape: tuple[int, int]
    rows: range
    columns: range
    transposed: bool = False  # if it is float, it is stored [inputs, outputs]
    expert: tuple[int, int] | None = None  # its index and their count, where one tensor has all


class Checkpoint(ABC):
    """Modules have the names that transformers gives them, without the model's prefix."""

    files: TensorFiles
    quantization: str  # empty if all weights are float

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether there is such a tensor, or such a module with a weight in any format."""

    @abstractmethod
    def is_quantized(self, module: str) -> bool: ...

    @abstractmethod
    def floats(self, name: str, *shape: int) -> Tensor:
        """A small tensor, such as a norm's weight or a bias, in its stored type."""

    @abstractmethod
    def matrix(self, part: Slice) -> Weight:
        """A float one keeps its stored type."""

    def kv_scales(self, attention: str, heads: int) -> Tensor | None:
        """[keys | values, KV heads], for an FP8 cache."""
        return None

    def is_known_extra(self, name: str) -> bool:
        """Whether leaving this tensor of `files` unread is known not to change the output."""
        return False

    def check_all_read(self) -> None:
        """Refuses tensors that the model did not ask for, as it would then be another model."""
        files = self.files
        unread = [n for n in files.entries.keys() - files.names_read if not self.is_known_extra(n)]
        if not unread:
            return
        entry = files.entries[min(unread)]
        more = f" and {len(unread) - 1} more" if len(unread) > 1 else ""
        layer = re.match(r"\w+\.\d+\.", min(unread))
        if layer and not any(name.startswith(layer[0]) for name in files.names_read):
            cause = "the config gives fewer layers than the weights have"
        else:
            cause = "the config is another model's, or this variant of the model is not supported"
        raise LoadError(
            f"{entry.file}: the model does not use the tensor {entry.key}{more}; {cause}"
        )

    def stored_dtype(self) -> torch.dtype:
        """That of the largest float matrix."""
        matrices = [
            entry
            for name, entry in self.files.entries.items()
            if name.endswith(".weight") and entry.dtype in FLOATS and len(entry.shape) > 1
        ]
        largest = max(matrices, key=lambda entry: entry.size, default=None)
        return FLOATS[largest.dtype] if largest else torch.float16

    def loaded_bytes(self, float_bits: int) -> int:
        """About how much memory the weights take, if float ones take `float_bits` each."""
        return sum(
            math.prod(entry.shape) * float_bits // 8 if entry.dtype in FLOATS else entry.size
            for name, entry in self.files.entries.items()
            if "vision_tower" not in name
        )
