"""Rounds float weights to int16 or int8, in the panels of csrc/kernels/matmul_dense.h.

A panel is a series of blocks of DENSE_BLOCK inputs, of which the last may be shorter. Each is

    codes [word, output, 4 bytes], float32 scale [output]

A word holds consecutive inputs. int8 codes are of the rotated weights, and have 128 added.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_shard.ops.cpu import _kernels
from shardline_shard.ops.cpu.memory import Arena
from shardline_shard.ops.cpu.packing import PackedMatrix
from shardline_shard.weights.rotated import ROTATION, rotate

_INT16_NORM = 46300  # kInt16Norm in csrc/kernels/kv_store.h
_CHUNK_WEIGHTS = 1 << 20  # converted to float32 at a time


def pack_dense(
    weight: Tensor, bias: Tensor | None, int8: bool, device: _kernels.Device, arena: Arena
) -> PackedMatrix:
    (outputs, inputs), width, block = weight.shape, device.panel_width, _kernels.DENSE_BLOCK
    depth, padding = inputs + -inputs % ROTATION, -outputs % (2 * width)  # a tile has two panels
    words = depth // (4 if int8 else 2) + -(-depth // block)
    data = arena.take(((outputs + padding) // width, words, width), torch.int32)
    gain = torch.ones(inputs) if int8 else None
    step = 2 * -(-_CHUNK_WEIGHTS // (2 * width * depth))
    for rows, target in zip(weight.split(step * width), data.split(step), strict=True):
        rows = pad(rows.float(), (0, depth - inputs, 0, len(target) * width - len(rows)))
        blocks = (rotate(rows) if int8 else rows).split(block, 1)
        packed = torch.cat([_words(part, int8) for part in blocks], 1)
        target.copy_(packed.view(len(target), width, words).mT)
    bias = None if bias is None else pad(bias, (0, padding))
    storage = _kernels.Storage.dense_i8 if int8 else _kernels.Storage.dense_i16
    native = _kernels.Matrix(
        data, storage, outputs, inputs, depth, block, block, 0, 1, None, bias, None, 0, None, None,
        gain,
    )  # fmt: skip
    return PackedMatrix(native, outputs, inputs, (data, bias, gain), False)


def _words(block: Tensor, int8: bool) -> Tensor:
    """int32 [outputs, words]: the codes, and then the scale."""
    scales = block.abs().amax(1, True).clamp(min=1e-18) / (127 if int8 else 32767)
    if not int8:
        scales = scales.maximum(block.norm(dim=1, keepdim=True) / _INT16_NORM)
    codes = (block / scales).round_().contiguous()
    codes = codes.add_(128).byte() if int8 else codes.short()
    return torch.cat([codes.view(torch.int32), scales.view(torch.int32)], 1)
