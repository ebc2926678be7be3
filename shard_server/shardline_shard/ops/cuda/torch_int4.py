"""torch's own 4-bit matmul (tinygemm). It has another layout, so it needs a copy of the weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_shard.ops.cuda.packing import CudaWeight, Packed

NAME = "torch int4"
MAX_ROWS = 64  # it reads all the weights again for every 16 rows
_INNER_TILES = 8  # of 16 inputs each, which one load fetches


@dataclass(frozen=True)
class TwoLayouts(Packed):
    """A Packed matrix, and the same weights as torch takes them."""

    torch_words: Tensor  # int32, in an order that is torch's own business
    torch_scales: Tensor  # bfloat16 [groups, outputs, scale | offset]

    @classmethod
    def copy_of(cls, weight: Packed) -> "TwoLayouts":
        slices = torch.arange(weight.shape[0], device=weight.words.device).split(2048)
        codes = torch.cat([weight.codes_of(outputs).to(torch.uint8) for outputs in slices])
        words = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], _INNER_TILES)
        return cls(**vars(weight), torch_words=words, torch_scales=_scales(weight).bfloat16())


def fits(weight: CudaWeight) -> bool:
    """Whether torch's format, (code - 8) * scale + offset in bfloat16, holds it without loss."""
    return (
        isinstance(weight, Packed)
        and (weight.bits, weight.dtype) == (4, torch.bfloat16)
        and weight.codes in ("zero points", "offsets")
        and weight.group in (32, 64, 128, 256)
        and weight.shape[0] % 8 == weight.depth % (16 * _INNER_TILES) == 0
        and torch.equal(scales := _scales(weight), scales.bfloat16().float())
    )


def copy_bytes(weight: Packed) -> int:
    return weight.shape[0] * weight.depth // 2 + weight.scales.nbytes


def matmul(x: Tensor, weight: TwoLayouts, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    x = weight.gather_inputs(x)
    y = torch._weight_int4pack_mm(x, weight.torch_words, weight.group, weight.torch_scales)
    return y if bias is None else y.add_(bias)


def _scales(weight: Packed) -> Tensor:
    return torch.stack(weight.scales_of(slice(None)), -1).transpose(0, 1).contiguous()
