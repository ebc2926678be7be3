"""Packs weights into the layouts that the Triton kernels read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_shard.common.errors import LoadError
from shardline_shard.weights.regroup import regroup
from shardline_shard.weights.types import QuantizedWeight, minifloats

FRAGMENT = 16  # inputs in one tensor core operand


@dataclass(frozen=True)
class Packed:
    """A quantized matrix, in int32 words that each hold 32 / bits codes.

    The inputs are cut into K tiles of 32 / bits fragments. For one output, a K tile is FRAGMENT
    words, and bit field j of those words is fragment j: consecutive inputs of one quantization
    group. So one shift and mask gives a whole tensor core operand, and no data moves between
    threads.

    Outputs are padded to a multiple of 16, so that loads are aligned.
    """

    words: Tensor  # int32 [K tiles, outputs, FRAGMENT]
    scales: Tensor  # float16 [depth / group, outputs]
    zeros: Tensor  # shaped like `scales`: uint8 zero points, or float16 offsets
    unit: float  # multiplies the scales and offsets, which are stored divided by it to fit float16
    # int32 [depth]: the input in each packed column, or the number of inputs for padding. None if
    # the inputs are already in order.
    gather: Tensor | None
    shape: tuple[int, int]  # outputs, inputs
    bits: int
    group: int  # inputs that share a scale
    zero_step: float  # 0 if `zeros` holds offsets
    floats: bool  # the codes are FP4 or FP8

    @classmethod
    def of(cls, weight: QuantizedWeight, device: torch.device) -> "Packed":
        outputs, inputs = weight.shape
        group, source_groups, gather = regroup(weight.groups, weight.bits)
        codes = weight.codes.to(device)
        if gather is not None:
            codes = codes[:, gather.clamp(min=0).to(device)]
            gather = gather.where(gather >= 0, inputs).to(device)
        fields = 32 // weight.bits
        codes = pad(codes, (0, -codes.shape[1] % (fields * FRAGMENT), 0, -outputs % 16))
        codes = codes.reshape(len(codes), -1, fields, FRAGMENT).permute(1, 0, 3, 2)
        if weight.bits == 4:
            codes = codes[..., ::2] | codes[..., 1::2] << 4
        words = codes.contiguous().view(torch.int32).squeeze(-1)
        *tables, unit = weight.to_float16()
        scales, zeros = (
            pad(x[:, source_groups].to(device).T, (0, -outputs % 16)).contiguous() for x in tables
        )
        return cls(
            words, scales, zeros, unit, gather, (outputs, inputs), weight.bits, group,
            0 if weight.has_offsets else weight.zero_step, weight.floats,
        )  # fmt: skip

    @property
    def depth(self) -> int:
        """The number of packed columns: the inputs, plus padding that makes all groups equal."""
        return len(self.scales) * self.group

    def gather_inputs(self, x: Tensor) -> Tensor:
        """Puts x [rows, inputs] in the order of the packed columns, as [rows, depth]."""
        return x if self.gather is None else pad(x, (0, 1)).index_select(1, self.gather)

    def rows(self, outputs: Tensor | slice) -> Tensor:
        """Dequantizes some outputs in plain torch, to float32 [selected outputs, inputs]."""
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
        columns = self.gather.long().expand_as(rows)
        return rows.new_zeros(len(rows), self.shape[1] + 1).scatter_(1, columns, rows)[:, :-1]


@dataclass(frozen=True)
class Part:
    """Neighbouring outputs of a matrix that are stored in one format."""

    weight: Tensor | Packed
    bias: Tensor | None


@dataclass(frozen=True)
class StackedExperts:
    """The same projection of every expert, stacked along a new first axis.

    The fields are those of `Packed`. For float weights, `words` holds the weights and `scales` is
    None.
    """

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
    def of(cls, parts: Sequence[Part]) -> "StackedExperts":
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

        # With act-order under tensor parallelism, each expert has its own group size and depth.
        # They are padded to a common layout.
        first, group = packed[0], math.gcd(*(w.group for w in packed))
        depth, device = max(w.depth for w in packed), first.words.device

        def stacked(tensors: list[Tensor], fill: int = 0) -> Tensor:
            longest = max(tensors, key=len)
            out = longest.new_full((len(tensors), *longest.shape), fill)
            for row, tensor in zip(out, tensors, strict=True):
                row[: len(tensor)] = tensor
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
        """A view of one expert, for the plain torch fallback."""
        bias = None if self.bias is None else self.bias[expert]
        if self.scales is None or self.zeros is None or self.units is None:
            return Part(self.words[expert], bias)
        weight = Packed(
            self.words[expert], self.scales[expert], self.zeros[expert], float(self.units[expert]),
            None if self.gather is None else self.gather[expert],
            self.shape, self.bits, self.group, self.zero_step, self.floats,
        )  # fmt: skip
        return Part(weight, bias)
