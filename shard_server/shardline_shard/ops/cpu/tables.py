"""Packs NVFP4, MXFP4 and IQ4 weights into the panels of csrc/kernels/table_panel.h.

A panel is a series of blocks. Each is

    scale [output], codes [word, output, 4]

The words are as in packing.py. A scale is an FP8 number in NVFP4, an exponent byte in MXFP4, and a
float16 in IQ4.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from shardline_shard.ops.cpu._kernels import Storage
from shardline_shard.weights.types import MXFP4_BLOCK, NVFP4_BLOCK, QuantizedWeight

_IQ4_BLOCK = 32
_FP4_UNIT = 0.5  # the kernel's table holds twice the values
_FP8_UNIT = 256  # see csrc/kernels/fp8.h


class TableScales(NamedTuple):
    storage: Storage
    block: int  # inputs that share a scale
    stored: Tensor  # [outputs, groups], in the type that the kernel reads
    unit: float  # multiplies every output
    by_output: Tensor | None = None  # float32 [outputs], which multiplies too


def table_scales(weight: QuantizedWeight) -> TableScales:
    if weight.nonlinear:
        halves, _, unit = weight.to_float16()
        return TableScales(Storage.iq4, _IQ4_BLOCK, halves, unit)
    if (outer := weight.tensor_scales) is not None:
        fp8 = (weight.scales / outer).nan_to_num_(0).to(torch.float8_e4m3fn).view(torch.uint8)
        return TableScales(Storage.nvfp4, NVFP4_BLOCK, fp8, _FP4_UNIT * _FP8_UNIT, outer[:, 0])
    exponents = (weight.scales.view(torch.int32) >> 23).to(torch.uint8)
    return TableScales(Storage.mxfp4, MXFP4_BLOCK, exponents, _FP4_UNIT)
