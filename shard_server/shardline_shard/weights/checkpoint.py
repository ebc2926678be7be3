"""One interface over all formats: a layer asks for its slice, and never learns the format."""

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
    """The rows and columns that a shard wants of a module's weight [outputs, inputs]."""

    module: str
    shape: tuple[int, int]  # of the whole weight
    rows: range
    columns: range
    transposed: bool = False  # a float weight is stored as [inputs, outputs], as in GPT-2
    expert: tuple[int, int] | None = None  # (index, count), if one tensor stacks all experts


class Checkpoint(ABC):
    """A model's weights, under the names that transformers gives them, less the model's prefix.

    A missing tensor, or one of the wrong shape or type, raises a `LoadError` that names it. A
    result may be a view of a mapped file, so copy whatever must outlive a change to that file.
    Reads are noted, so that `check_all_read` can find the tensors that the model ignored.
    """

    files: TensorFiles
    quantization: str  # empty if all weights are float
    _ignored: tuple[str, ...] = ()

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether there is such a tensor, or such a module with a weight in any format."""

    @abstractmethod
    def is_quantized(self, module: str) -> bool: ...

    @abstractmethod
    def floats(self, name: str, *shape: int) -> Tensor:
        """A small tensor, such as a norm's weight or a bias, in its stored type."""

    @abstractmethod
    def matrix(self, slice_: Slice) -> Weight:
        """Reads only this slice. A float weight keeps its stored type."""

    def kv_scales(self, attention: str, heads: int) -> Tensor | None:
        """An attention module's FP8 cache scales as [keys | values, KV heads], if it has any."""
        return None

    def ignore(self, module: str) -> None:
        """Allows the checkpoint to hold a module that this model has no use for."""
        self._ignored = (*self._ignored, f"{module}.")

    def is_known_extra(self, name: str) -> bool:
        """Whether leaving this tensor of `files` unread is known not to change the output."""
        return False

    def check_all_read(self) -> None:
        """Refuses unread tensors, because ignoring them could change the output."""
        files = self.files
        unread = [
            name
            for name in files.entries.keys() - files.names_read
            if not (name.startswith(self._ignored) or self.is_known_extra(name))
        ]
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
        """The type of the largest float matrix, or float16 if there is none."""
        matrices = [
            entry
            for name, entry in self.files.entries.items()
            if name.endswith(".weight") and entry.dtype in FLOATS and len(entry.shape) > 1
        ]
        largest = max(matrices, key=lambda entry: entry.size, default=None)
        return FLOATS[largest.dtype] if largest else torch.float16

    def loaded_bytes(self, float_bits: int) -> int:
        """About how much memory the weights read so far take, with `float_bits` for a float."""
        return sum(
            math.prod(entry.shape) * float_bits // 8 if entry.dtype in FLOATS else entry.size
            for name, entry in self.files.entries.items()
            if name in self.files.names_read
        )
