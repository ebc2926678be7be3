import math

import torch

from shardline_shard.weights.checkpoint import Slice
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import TensorFiles
from shardline_shard.weights.types import QuantizedWeight


class Fp8:
    name = "fp8"

    def __init__(self, config: Config, files: TensorFiles) -> None:
        self._files, self._block = files, block_of(config, "weight_block_size")
        if (kind := config.get("fmt", "e4m3")) not in ("e4m3", "float8_e4m3fn"):
            raise config.error(f"FP8 with `fmt` {kind!r} is not supported, only e4m3")

    def read(self, part: Slice) -> QuantizedWeight:
        # Despite its name, this too multiplies.
        inverse = f"{part.module}.weight_scale_inv"
        name = inverse if self._block or inverse in self._files else f"{part.module}.weight_scale"
        return read_fp8(self._files, part, name, self._block)


def block_of(config: Config, key: str) -> tuple[int, int] | None:
    block = config.find(list, key)
    if block is None:
        return None
    if len(block) != 2 or min(config.checked(int, key, side) for side in block) <= 0:
        raise config.error(f"`{key}` must be two positive integers")
    return block[0], block[1]


def read_fp8(
    files: TensorFiles, part: Slice, scale: str, block: tuple[int, int] | None
) -> QuantizedWeight:
    """Without a block, the scale is one number, or one for each output."""
    (outputs, inputs), rows, columns = part.shape, part.rows, part.columns
    codes = files.read(f"{part.module}.weight", part.shape, rows, columns, types=["F8_E4M3"])
    stored = files.entry(scale).shape
    if block is None and math.prod(stored) == 1:
        (height, width), scales = part.shape, files.read(scale, stored).view(1, 1)
    else:
        height, width = block or (1, inputs)
        scales = files.read(scale, (-(-outputs // height), -(-inputs // width)))
    return QuantizedWeight.of_floats(
        codes,
        scales[torch.arange(rows.start, rows.stop) // height].float(),
        torch.arange(columns.start, columns.stop) // width,
        bits=8,
    )
