"""Quantized weights as the Triton kernels read them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_shard.weights.regroup import regroup
from shardline_shard.weights.types import QuantizedWeight

SLICE = 16


@dataclass(frozen=True)
class Packed:
    """Field j of 16 neighbouring words holds 16 consecutive inputs, which share a group. So one
    shift and mask gives a whole operand for the tensor cores, and nothing moves between threads.

    Outputs are padded to a multiple of 16, so that loads are aligned.
    """

    words: Tensor  # int32 [steps, outputs, SLICE]; a step is 32 / bits slices
    scales: Tensor  # float16 [depth / group, outputs]
    zeros: Tensor  # uint8, the same shape
    gather: Tensor | None  # the input at each of `depth` places, where `inputs` stands for zero
    shape: tuple[int, int]  # outputs, inputs
    bits: int
    group: int
    zero_step: float

    @classmethod
    def of(cls, weight: QuantizedWeight, device: torch.device) -> "Packed":
        outputs, inputs = weight.shape
        group, sources, gather = regroup(weight.groups, weight.bits)
        codes = weight.codes.to(device)
        if gather is not None:
            codes = codes[:, gather.clamp(min=0).to(device)]
            gather = gather.where(gather >= 0, inputs).to(device)
        fields = 32 // weight.bits
        codes = pad(codes, (0, -codes.shape[1] % (fields * SLICE), 0, -outputs % 16))
        codes = codes.reshape(len(codes), -1, fields, SLICE).permute(1, 0, 3, 2)
        if weight.bits == 4:
            codes = codes[..., ::2] | codes[..., 1::2] << 4
        words = codes.contiguous().view(torch.int32).squeeze(-1)
        scales, zeros = (
            pad(x.to(device).T, (0, -outputs % 16)).contiguous()
            for x in (weight.scales[:, sources].half(), weight.zeros[:, sources])
        )
        return cls(
            words, scales, zeros, gather, (outputs, inputs), weight.bits, group, weight.zero_step
        )

    @property
    def depth(self) -> int:
        return len(self.scales) * self.group

    def arrange(self, x: Tensor) -> Tensor:
        """[rows, inputs] to [rows, depth]"""
        return x if self.gather is None else pad(x, (0, 1)).index_select(1, self.gather)

    def rows(self, outputs: Tensor | slice) -> Tensor:
        """Those rows of the weight [outputs, inputs] as float32, in plain torch."""
        words = self.words[:, outputs].transpose(0, 1)
        shifts = torch.arange(0, 32, self.bits, dtype=torch.int32, device=words.device)
        codes = (words[:, :, None] >> shifts[:, None] & 2**self.bits - 1).flatten(1)
        codes = codes[:, : self.depth].reshape(len(words), -1, self.group)
        zeros = self.zeros[:, outputs].T[:, :, None].float() * self.zero_step
        rows: Tensor = ((codes - zeros) * self.scales[:, outputs].T[:, :, None]).flatten(1)
        if self.gather is None:
            return rows
        places = self.gather.long().expand_as(rows)
        return rows.new_zeros(len(rows), self.shape[1] + 1).scatter_(1, places, rows)[:, :-1]
