import torch

from shardline_shard.common.errors import LoadError
from shardline_shard.weights.checkpoint import Slice
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import TensorFiles
from shardline_shard.weights.types import QuantizedWeight


class Mxfp4:
    """gpt-oss's experts: FP4 codes, with a power of two for each 32."""

    name = "mxfp4"

    def __init__(self, config: Config, files: TensorFiles) -> None:
        self._files = files

    def read(self, part: Slice) -> QuantizedWeight:
        if part.expert is None:
            raise LoadError(f"{self._files.path}: MXFP4 is only for experts, not {part.module}")
        (index, count), columns = part.expert, part.columns
        shape = (count, part.shape[0], -(-part.shape[1] // 32))
        blocks = range(columns.start // 32, -(-columns.stop // 32))
        wanted = range(index, index + 1), part.rows, blocks
        (pairs,) = self._files.read(f"{part.module}_blocks", (*shape, 16), *wanted, types=["U8"])
        (powers,) = self._files.read(f"{part.module}_scales", shape, *wanted, types=["U8"])
        inputs = torch.arange(len(columns)) + columns.start % 32
        codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)
        return QuantizedWeight.of_floats(
            codes[:, columns.start % 32 :][:, : len(columns)],
            (powers.float() - 127).exp2(),
            inputs // 32,
            bits=4,
        )
