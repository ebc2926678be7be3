"""Reads scales or zero points that are given for the tensor, for each output or for each block."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from shardline_shard.weights.checkpoint import Slice
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import FLOATS, TensorFiles


def scale_block_shape(config: Config, key: str) -> tuple[int, int] | None:
    """The (outputs, inputs) that share one scale, if the config gives them."""
    block = config.find(list, key)
    if block is None:
        return None
    if len(block) != 2 or min(config.checked(int, key, side) for side in block) <= 0:
        raise config.error(f"`{key}` must be two positive integers")
    return block[0], block[1]


def read_by_block(
    files: TensorFiles,
    slice_: Slice,
    name: str,
    block: tuple[int, int] | None,
    types: Iterable[str] = FLOATS,
) -> tuple[Tensor, Tensor]:
    """Gives the values [slice's outputs, groups], and the group of each of the slice's inputs.

    If `block` is None, there is one value for the tensor, or one for each output.
    """
    (outputs, inputs), rows, columns = slice_.shape, slice_.rows, slice_.columns
    stored = files.entry(name).shape
    whole = block is None and math.prod(stored) == 1
    height, width = slice_.shape if whole else block or (1, inputs)
    shape = -(-outputs // height), -(-inputs // width)
    flat = whole or (block is None and stored == (outputs,))
    values = files.read(name, stored if flat else shape, types=types).view(shape)
    return (
        values[torch.arange(rows.start, rows.stop) // height],
        torch.arange(columns.start, columns.stop) // width,
    )
