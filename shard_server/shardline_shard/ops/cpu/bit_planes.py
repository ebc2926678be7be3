"""Packs codes of 2 to 8 bits for csrc/kernels/bit_planes.h.

A quad is an int32 with four codes of one output, a byte each. A run of quads is stored as planes of
8, 4, 2 or 1 bits, which add up to the codes' width. The widest comes first, and has their lowest
bits. Each word of a plane has as many quads as fit, with the first in the low bits of every byte.
"""

from functools import reduce

import torch
from torch import Tensor


def to_planes(quads: Tensor, bits: int) -> Tensor:
    """From int32 [..., quads of a run, outputs] to [..., words, outputs]."""
    if bits == 8:
        return quads
    planes, lowest_bit = [], 0
    for width in (4, 2, 1):
        if bits & width:
            fields = quads >> lowest_bit & 0x01010101 * (2**width - 1) if bits != width else quads
            parts = torch.unflatten(fields, -2, (-1, 8 // width)).unbind(-2)
            planes.append(reduce(torch.bitwise_or, (x << i * width for i, x in enumerate(parts))))
            lowest_bit += width
    return torch.cat(planes, -2)
