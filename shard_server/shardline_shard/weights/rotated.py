"""The format of `--quantize int4`, whose matmul needs no floats in its inner loop.

Each input is first multiplied by a gain, which evens out the inputs' sizes. A Hadamard rotation of
every 64 then spreads the outliers that are left. The weights have had the inverse done to them, so
the product is unchanged. But both sides are now bell-shaped, and one float scale serves a whole
row of either.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_shard.weights.types import QuantizedWeight

ROTATION = 64  # inputs that are mixed with each other
SUB_BLOCK = 16  # codes that share a sub-scale


def hadamard(size: int) -> Tensor:
    """Sylvester's Hadamard matrix, scaled so that it is its own inverse."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    return matrix.div(size**0.5)


def rotate(x: Tensor) -> Tensor:
    """Pads the rows of x to a multiple of ROTATION, and rotates them."""
    blocks = pad(x, (0, -x.shape[1] % ROTATION)).unflatten(1, (-1, ROTATION))
    return torch.matmul(blocks, _MATRIX.to(x)).flatten(1)


_MATRIX = hadamard(ROTATION)


@dataclass(frozen=True)
class RotatedWeight:
    """A weight is (code - 8) * sub-scale * scale, and multiplies rotate(x * gain).

    The depth is the number of inputs, rounded up to a multiple of ROTATION.
    """

    # uint8 [outputs, depth / 2]. Four bytes hold eight inputs: the first four in their low nibbles,
    # and the next four in their high nibbles.
    codes: Tensor
    sub_scales: Tensor  # int8 [outputs, depth / SUB_BLOCK]
    scales: Tensor  # float32 [outputs]
    gain: Tensor  # float32 [inputs]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), len(self.gain)

    def after_rotation(self) -> QuantizedWeight:
        """The [outputs, depth] matrix that multiplies the rotated inputs."""
        words, scales = self.codes.unflatten(1, (-1, 4)), self.scales[:, None] * self.sub_scales
        codes = torch.cat([words & 15, words >> 4], 2).flatten(1)
        zeros = torch.full_like(scales, 8, dtype=torch.uint8)
        return QuantizedWeight(codes, scales, zeros, torch.arange(codes.shape[1]) // SUB_BLOCK, 4)

    def dequantize(self) -> Tensor:
        """The float matrix that does the same to the plain inputs."""
        return rotate(self.after_rotation().dequantize())[:, : len(self.gain)] * self.gain
