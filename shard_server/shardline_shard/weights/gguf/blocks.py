"""Unpacks GGUF's block types without loss. The byte layouts are ggml's `block_q*` structs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from shardline_shard.weights.fp4 import powers_of_two
from shardline_shard.weights.super_blocks import SUPER_BLOCK
from shardline_shard.weights.types import QuantizedWeight

# An unpacker takes bytes [blocks, block size]. It gives the codes, the scales, and either offsets
# or one zero point for all.
_Unpacked: TypeAlias = tuple[Tensor, Tensor, Tensor | int]
_CHUNK_BYTES = 1 << 22  # unpacked at a time, which bounds the temporaries


def _fp16(block: Tensor, at: int) -> Tensor:
    """The float16 at byte `at` of each block, as float32 [blocks, 1]."""
    return block[:, at : at + 2].reshape(-1).clone().view(torch.float16).float()[:, None]


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Unpacks each `run` bytes into the lowest field of every byte, then the next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return torch.flatten(data.reshape(len(data), -1, 1, run) >> shifts & 2**bits - 1, 1)


def _five_bits(data: Tensor) -> Tensor:
    return _fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) << 4


def _q2_k(b: Tensor) -> _Unpacked:
    scales, mins = b[:, :16] & 15, b[:, :16] >> 4
    return _fields(b[:, 16:80], 2, 32), _fp16(b, 80) * scales, -_fp16(b, 82) * mins


def _q3_k(b: Tensor) -> _Unpacked:
    scales = _fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4
    codes = _fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2
    return codes, _fp16(b, 108) * (scales.float() - 32), 4


def _with_six_bit_scales(b: Tensor, codes: Tensor) -> _Unpacked:
    scales, mins, rest = b[:, 4:16].chunk(3, dim=1)
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], dim=1)
    mins = torch.cat([mins & 63, rest >> 4 | mins >> 6 << 4], dim=1)
    return codes, _fp16(b, 0) * scales, -_fp16(b, 2) * mins


def _q5_k(b: Tensor) -> _Unpacked:
    return _with_six_bit_scales(b, _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4)


def _q6_k(b: Tensor) -> _Unpacked:
    codes = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4
    return codes, _fp16(b, 208) * b[:, 192:208].view(torch.int8), 32


def _iq4_nl(b: Tensor) -> _Unpacked:
    return _fields(b[:, 2:], 4, 16), _fp16(b, 0), 0


def _iq4_xs(b: Tensor) -> _Unpacked:
    scales = _fields(b[:, 4:8], 4, 1) | _fields(b[:, 2:4], 2, 1) << 4
    return _fields(b[:, 8:], 4, 16), _fp16(b, 0) * (scales.float() - 32), 0


def _mxfp4(b: Tensor) -> _Unpacked:
    return _fields(b[:, 1:], 4, 16), powers_of_two(b[:, :1]), 0


@dataclass(frozen=True)
class BlockType:
    name: str
    values: int  # weights in a block
    size: int  # bytes in a block
    bits: int  # of a code
    scale_offsets: tuple[int, ...]  # byte offsets of the block's float16 scales and offsets
    unpack: Callable[[Tensor], _Unpacked]
    floats: bool = False  # the codes are FP4, and the block starts with an exponent byte
    nonlinear: bool = False  # the codes stand for IQ4_VALUES

    def weight(self, rows: Tensor, columns: range) -> QuantizedWeight:
        """Unpacks these columns from `rows`, which has the bytes of whole rows of a matrix."""
        first, end = columns.start // self.values, -(-columns.stop // self.values)
        rows = rows[:, first * self.size : end * self.size]
        step = max(1, _CHUNK_BYTES // rows.shape[1])
        results: list[Tensor] = []
        for at in range(0, len(rows), step):
            chunk = rows[at : at + step]
            codes, scales, zeros = self.unpack(chunk.reshape(-1, self.size))
            if isinstance(zeros, int):
                zeros = torch.full(scales.shape, zeros, dtype=torch.uint8)
            unpacked = [x.reshape(len(chunk), -1) for x in (codes, scales, zeros)]
            results = results or [x.new_empty(len(rows), x.shape[1]) for x in unpacked]
            for result, values in zip(results, unpacked, strict=True):
                result[at : at + step] = values
        codes, scales, zeros = results
        skipped, group = columns.start % self.values, codes.shape[1] // scales.shape[1]
        groups = (torch.arange(len(columns)) + skipped) // group
        return QuantizedWeight(
            codes[:, skipped : skipped + len(columns)], scales, zeros, groups,
            8 if self.bits > 4 else 4, floats=self.floats, nonlinear=self.nonlinear,
            used_bits=self.bits, super_scales=self._super_scales(rows),
        )  # fmt: skip

    def _super_scales(self, rows: Tensor) -> Tensor | None:
        if self.values != SUPER_BLOCK or self.nonlinear:
            return None
        at, count = self.scale_offsets[0], len(self.scale_offsets)
        data = rows.unflatten(1, (-1, self.size))[..., at : at + 2 * count]
        halves: Tensor = data.clone(memory_format=torch.contiguous_format).view(torch.float16)
        halves[..., 1:].neg_()  # the file's mins are subtracted
        return halves


# By ggml's type number.
BLOCK_TYPES = {
    2: BlockType("Q4_0", 32, 18, 4, (0,), lambda b: (_fields(b[:, 2:], 4, 16), _fp16(b, 0), 8)),
    3: BlockType(
        "Q4_1", 32, 20, 4, (0, 2), lambda b: (_fields(b[:, 4:], 4, 16), _fp16(b, 0), _fp16(b, 2))
    ),
    6: BlockType("Q5_0", 32, 22, 5, (0,), lambda b: (_five_bits(b[:, 2:]), _fp16(b, 0), 16)),
    7: BlockType(
        "Q5_1", 32, 24, 5, (0, 2), lambda b: (_five_bits(b[:, 4:]), _fp16(b, 0), _fp16(b, 2))
    ),
    8: BlockType("Q8_0", 32, 34, 8, (0,), lambda b: (b[:, 2:] ^ 128, _fp16(b, 0), 128)),
    10: BlockType("Q2_K", 256, 84, 2, (80, 82), _q2_k),
    11: BlockType("Q3_K", 256, 110, 3, (108,), _q3_k),
    12: BlockType(
        "Q4_K", 256, 144, 4, (0, 2), lambda b: _with_six_bit_scales(b, _fields(b[:, 16:], 4, 32))
    ),
    13: BlockType("Q5_K", 256, 176, 5, (0, 2), _q5_k),
    14: BlockType("Q6_K", 256, 210, 6, (208,), _q6_k),
    20: BlockType("IQ4_NL", 32, 18, 4, (0,), _iq4_nl, nonlinear=True),
    23: BlockType("IQ4_XS", 256, 136, 4, (0,), _iq4_xs, nonlinear=True),
    39: BlockType("MXFP4", 32, 17, 4, (), _mxfp4, floats=True),
}
