"""Weights as the Triton kernels read them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_shard.common.errors import LoadError
from shardline_shard.weights.regroup import regroup
from shardline_shard.weights.types import QuantizedWeight, minifloats

SLICE = 16


@dataclass(frozen=True)
class Packed:
    """Field j of 16 neighbouring words holds 16 consecutive inputs, which share a group. So one
    shift and mask gives a whole operand for the tensor cores, and nothing moves between threads.

    Outputs are padded to a multiple of 16, so that loads are aligned.
    """

    words: Tensor  # int32 [steps, outputs, SLICE]; a step is 32 / bits slices
    scales: Tensor  # float16 [depth / group, outputs]
    zeros: Tensor  # the same shape: uint8, or float16 offsets
    unit: float  # of scales and offsets
    gather: Tensor | None  # the input at each of `depth` places, where `inputs` stands for zero
    shape: tuple[int, int]  # outputs, inputs
    bits: int
    group: int
    zero_step: float  # 0 for offsets
    floats: bool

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
        *tables, unit = weight.halved()
        scales, zeros = (
            pad(x[:, sources].to(device).T, (0, -outputs % 16)).contiguous() for x in tables
        )
        return cls(
            words, scales, zeros, unit, gather, (outputs, inputs), weight.bits, group,
            0 if weight.has_offsets else weight.zero_step, weight.floats,
        )  # fmt: skip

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
        values = minifloats(codes, self.bits) if self.floats else codes
        scales, zeros = (x[:, outputs].T[:, :, None].float() for x in (self.scales, self.zeros))
        rows = (values - zeros * self.zero_step) * scales + (0 if self.zero_step else zeros)
        rows = rows.flatten(1) * self.unit
        if self.gather is None:
            return rows
        places = self.gather.long().expand_as(rows)
        return rows.new_zeros(len(rows), self.shape[1] + 1).scatter_(1, places, rows)[:, :-1]


@dataclass(frozen=True)
class Part:
    weight: Tensor | Packed
    bias: Tensor | None


@dataclass(frozen=True)
class Stack:
    """One matrix of every expert: Packed's tensors, or a float weight as `words`, by expert."""

    words: Tensor
    bias: Tensor | None
    shape: tuple[int, int]
    scales: Tensor | None = None
    zeros: Tensor | None = None
    units: Tensor | None = None
    gather: Tensor | None = None
    depth: int = 0
    bits: int = 16
    group: int = 0
    zero_step: float = 0
    floats: bool = True

    @classmethod
    def of(cls, parts: Sequence[Part]) -> "Stack":
        weights, biases = [p.weight for p in parts], [p.bias for p in parts if p.bias is not None]
        bias, shape = torch.stack(biases) if biases else None, weights[0].shape
        kinds = {
            (w.shape, w.bits, w.zero_step, w.floats) if isinstance(w, Packed) else w.shape
            for w in weights
        }
        if len(kinds) > 1:
            raise LoadError(
                "on a GPU, a layer's experts must all be quantized alike; "
                "use another export, or --kernels cpu"
            )
        if not (packed := [w for w in weights if isinstance(w, Packed)]):
            dense = torch.stack([w for w in weights if isinstance(w, Tensor)])
            return cls(dense, bias, (shape[0], shape[1]))

        # Under act-order and a split, each expert's groups are ragged in their own way.
        first, group = packed[0], math.gcd(*(w.group for w in packed))
        depth, device = max(w.depth for w in packed), first.words.device

        def stacked(tensors: list[Tensor], fill: int = 0) -> Tensor:
            longest = max(tensors, key=len)
            out = longest.new_full((len(tensors), *longest.shape), fill)
            for own, tensor in zip(out, tensors, strict=True):
                own[: len(tensor)] = tensor
            return out

        in_order = torch.arange(shape[1], dtype=torch.int32, device=device)
        gathers = [in_order if w.gather is None else w.gather for w in packed]
        return cls(
            stacked([w.words for w in packed]),
            bias,
            first.shape,
            stacked([w.scales.repeat_interleave(w.group // group, 0) for w in packed]),
            stacked([w.zeros.repeat_interleave(w.group // group, 0) for w in packed]),
            torch.tensor([w.unit for w in packed]).to(device),
            stacked(gathers, shape[1]) if any(w.gather is not None for w in packed) else None,
            depth, first.bits, group, first.zero_step, first.floats,
        )  # fmt: skip

    def __getitem__(self, expert: int) -> Part:
        """A view of one expert, for plain torch."""
        bias = None if self.bias is None else self.bias[expert]
        if self.scales is None or self.zeros is None or self.units is None:
            return Part(self.words[expert], bias)
        weight = Packed(
            self.words[expert], self.scales[expert], self.zeros[expert], float(self.units[expert]),
            None if self.gather is None else self.gather[expert],
            self.shape, self.bits, self.group, self.zero_step, self.floats,
        )  # fmt: skip
        return Part(weight, bias)
