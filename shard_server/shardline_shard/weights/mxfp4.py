"""Reads gpt-oss's MXFP4 experts."""

import torch

from shardline_shard.common.errors import LoadError
from shardline_shard.weights.checkpoint import Slice
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import TensorFiles
from shardline_shard.weights.fp4 import powers_of_two
from shardline_shard.weights.types import QuantizedWeight


class Mxfp4:
    """FP4 codes, two to a byte, with a power-of-two scale for each 32 inputs."""

    name = "mxfp4"

    def __init__(self, config: Config, files: TensorFiles) -> None:
        self._files = files

    def read(self, slice_: Slice) -> QuantizedWeight:
        if slice_.expert is None:
            raise LoadError(f"{self._files.path}: MXFP4 is only for experts, not {slice_.module}")
        (index, count), columns = slice_.expert, slice_.columns
        shape = (count, slice_.shape[0], -(-slice_.shape[1] // 32))
        blocks = range(columns.start // 32, -(-columns.stop // 32))
        ranges = range(index, index + 1), slice_.rows, blocks
        (pairs,) = self._files.read(f"{slice_.module}_blocks", (*shape, 16), *ranges, types=["U8"])
        (exponents,) = self._files.read(f"{slice_.module}_scales", shape, *ranges, types=["U8"])
        inputs = torch.arange(len(columns)) + columns.start % 32
        codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)
        return QuantizedWeight.of_floats(
            codes[:, columns.start % 32 :][:, : len(columns)],
            powers_of_two(exponents),
            inputs // 32,
            bits=4,
        )
