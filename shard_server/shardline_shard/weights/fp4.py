"""Reads NVFP4 and MXFP4 matrices, which compressed-tensors and ModelOpt lay out alike.

A byte holds two codes, the first in its low nibble.
"""

from dataclasses import replace

import torch
from torch import Tensor

from shardline_shard.common.errors import LoadError
from shardline_shard.weights.checkpoint import Slice
from shardline_shard.weights.files import TensorFiles
from shardline_shard.weights.types import MXFP4_BLOCK, NVFP4_BLOCK, QuantizedWeight, minifloats


def powers_of_two(exponents: Tensor) -> Tensor:
    """Decodes MXFP4's scales (e8m0) to float32."""
    return exponents.view(torch.float8_e8m0fnu).float()


def read_mxfp4(files: TensorFiles, slice_: Slice, codes_name: str) -> QuantizedWeight:
    codes, scales, groups = _read(files, slice_, codes_name, MXFP4_BLOCK, "U8")
    return QuantizedWeight.of_floats(codes, powers_of_two(scales), groups, bits=4)


def read_nvfp4(
    files: TensorFiles, slice_: Slice, codes_name: str, tensor_scale_name: str, divides: bool
) -> QuantizedWeight:
    """With `divides`, the file holds the reciprocal of the tensor's scale."""
    codes, scales, groups = _read(files, slice_, codes_name, NVFP4_BLOCK, "F8_E4M3")
    entry = files.entry(tensor_scale_name)
    outer = files.read(tensor_scale_name, (1,) if entry.shape else ()).float().view(1, 1)
    if divides and outer == 0:
        raise LoadError(
            f"{entry.file}: {entry.key} has a scale of zero, which the weights are divided by; "
            "download the model again, or repeat the conversion that wrote it"
        )
    scales = minifloats(scales, 8)
    scales, outer = (scales / outer, 1 / outer) if divides else (scales * outer, outer)
    weight = QuantizedWeight.of_floats(codes, scales, groups, bits=4)
    return replace(weight, tensor_scales=outer.repeat(len(codes), 1))


def _read(
    files: TensorFiles, slice_: Slice, codes_name: str, block: int, scale_type: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the codes, the bytes of the scales, and each input's group."""
    (outputs, inputs), rows, columns = slice_.shape, slice_.rows, slice_.columns

    def read(name: str, inputs_per_byte: int, dtype: str) -> Tensor:
        shape = outputs, -(-inputs // inputs_per_byte)
        used = range(columns.start // inputs_per_byte, -(-columns.stop // inputs_per_byte))
        return files.read(name, shape, rows, used, types=[dtype])

    pairs = read(codes_name, 2, "U8")
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)
    return (
        codes[:, columns.start % 2 :][:, : len(columns)],
        read(f"{slice_.module}.weight_scale", block, scale_type),
        (torch.arange(len(columns)) + columns.start % block) // block,
    )
