"""Reads FP8 (e4m3) weights, with a scale for the tensor, for each output or for each block."""

import math

import torch

from shardline_shard.weights.checkpoint import Slice
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import TensorFiles
from shardline_shard.weights.types import QuantizedWeight


class Fp8:
    name = "fp8"

    def __init__(self, config: Config, files: TensorFiles) -> None:
        self._files, self._block = files, scale_block_shape(config, "weight_block_size")
        if (kind := config.get("fmt", "e4m3")) not in ("e4m3", "float8_e4m3fn"):
            raise config.error(f"FP8 with `fmt` {kind!r} is not supported, only e4m3")

    def read(self, slice_: Slice) -> QuantizedWeight:
        # Despite its name, `weight_scale_inv` multiplies the codes, as `weight_scale` does.
        inverse = f"{slice_.module}.weight_scale_inv"
        name = inverse if self._block or inverse in self._files else f"{slice_.module}.weight_scale"
        return read_fp8(self._files, slice_, name, self._block)


def scale_block_shape(config: Config, key: str) -> tuple[int, int] | None:
    """The (outputs, inputs) that share one scale, if the config gives them."""
    block = config.find(list, key)
    if block is None:
        return None
    if len(block) != 2 or min(config.checked(int, key, side) for side in block) <= 0:
        raise config.error(f"`{key}` must be two positive integers")
    return block[0], block[1]


def read_fp8(
    files: TensorFiles, slice_: Slice, scale_name: str, block: tuple[int, int] | None
) -> QuantizedWeight:
    """If `block` is None, there is one scale for the tensor, or one for each output."""
    (outputs, inputs), rows, columns = slice_.shape, slice_.rows, slice_.columns
    codes = files.read(f"{slice_.module}.weight", slice_.shape, rows, columns, types=["F8_E4M3"])
    scale_shape = files.entry(scale_name).shape
    if block is None and math.prod(scale_shape) == 1:
        (height, width), scales = slice_.shape, files.read(scale_name, scale_shape).view(1, 1)
    else:
        height, width = block or (1, inputs)
        scales = files.read(scale_name, (-(-outputs // height), -(-inputs // width)))
    return QuantizedWeight.of_floats(
        codes,
        scales[torch.arange(rows.start, rows.stop) // height].float(),
        torch.arange(columns.start, columns.stop) // width,
        bits=8,
    )
