"""Packs weights into the layouts that the Triton kernels read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_shard.common.errors import LoadError
from shardline_shard.weights.regroup import regroup
from shardline_shard.weights.types import IQ4_VALUES, QuantizedWeight, iq4_values, minifloats

FRAGMENT = 16  # inputs in one tensor core operand
FP8_GROUP = 128
# Integers with whole zero points, integers with any offsets, FP4 or FP8, or IQ4's codes.
Codes: TypeAlias = Literal["zero points", "offsets", "floats", "table"]


def as_pairs(scales: Tensor) -> Tensor:
    return scales.int() & 0xFFFF if scales.dtype == torch.int16 else scales


@dataclass(frozen=True)
class Packed:
    """A quantized matrix: weight = (value of the code * scale + offset) * unit.

    An integer code's value is its distance from the middle code. With whole zero points, as GPTQ
    and AWQ have, the offset is added before the scale, where nothing is rounded.

    The codes lie in tiles of 16 x 16 words, for 16 outputs. A word has 16 / bits bit fields, and
    field j of a tile is its j-th fragment of 16 consecutive inputs. The words are in the order in
    which a tensor core takes an operand from a warp's 32 threads. So a thread loads its 8 words at
    once, and one shift and mask of a register gives it two weights.
    """

    words: Tensor  # int16 [outputs / 16, tiles * 256]
    # int32 [depth / group, outputs]: a scale and then an offset, each in `dtype`. Groups of 16 have
    # int16 if they need no offset. With larger groups, Triton could not load so few bytes ahead.
    scales: Tensor
    unit: float  # keeps the rest within float16's range; a power of two, except in NVFP4
    # int32 [depth]: the input in each packed column, or the number of inputs for padding. None if
    # the inputs are already in order.
    gather: Tensor | None
    shape: tuple[int, int]  # outputs, inputs
    bits: int
    group: int  # inputs that share a scale
    codes: Codes
    dtype: torch.dtype  # of the activations

    @classmethod
    def of(cls, weight: QuantizedWeight, device: torch.device, dtype: torch.dtype) -> "Packed":
        outputs, inputs = weight.shape
        group, source_groups, gather = regroup(weight.groups, weight.bits)
        integers = not (weight.floats or weight.nonlinear)
        codes, middle = weight.codes.to(device), 2 ** (weight.bits - 1) if integers else 0
        # Far from the middle, narrow codes would need a large offset, whose rounding would show.
        shift = middle - 2 ** (weight.code_bits - 1) if weight.has_offsets else 0
        codes = codes + shift if shift else codes
        if gather is not None:
            codes = codes[:, gather.clamp(min=0).to(device)]
            gather = gather.where(gather >= 0, inputs).to(device)
        fields = 16 // weight.bits
        codes = pad(codes, (0, -codes.shape[1] % (fields * FRAGMENT), 0, -outputs % FRAGMENT))
        # An output is (strip, upper half, thread's row), and an input is (tile, field, upper half,
        # thread's column, one of two).
        codes = codes.reshape(len(codes) // FRAGMENT, 2, 8, -1, fields, 2, 4, 2)
        codes = codes.permute(0, 3, 2, 6, 5, 1, 7, 4)
        if weight.bits == 4:
            codes = codes[..., ::2] | codes[..., 1::2] << 4
        words = codes.contiguous().view(torch.int16).flatten(1)

        if weight.has_offsets:
            offsets = weight.zeros + (middle - shift) * weight.scales
        else:
            offsets = (middle - weight.zeros.float() * weight.zero_step) * weight.scales
        largest_value = {4: 6, 8: 448}[weight.bits] if weight.floats else middle
        largest_value = -IQ4_VALUES[0] if weight.nonlinear else largest_value
        largest = float((largest_value * weight.scales.abs() + offsets.abs()).max())
        # Without its tensor scale, an NVFP4 weight is exact in either 16-bit type.
        outer = 1.0 if weight.tensor_scales is None else float(weight.tensor_scales.max()) or 1.0
        unit = outer * 2.0 ** (math.frexp(largest / outer)[1] - 15)
        kind: Codes = "offsets" if integers else "floats" if weight.floats else "table"
        if integers and weight.zero_step == 1 and not weight.has_offsets:
            kind, offsets = "zero points", (middle - weight.zeros.float()) * unit
        pairs = (torch.stack([weight.scales, offsets], -1).to(device) / unit).to(dtype)
        scales = pairs.view(torch.int32)[:, source_groups.to(device), 0].T.contiguous()
        scales = scales.short() if group == FRAGMENT and not offsets.any() else scales
        shape = outputs, inputs
        return cls(words, scales, unit, gather, shape, weight.bits, group, kind, dtype)

    @property
    def depth(self) -> int:
        """The number of packed columns: the inputs, plus padding that makes all groups equal."""
        return len(self.scales) * self.group

    def gather_inputs(self, x: Tensor) -> Tensor:
        """Puts x [rows, inputs] in the order of the packed columns, as [rows, depth]."""
        return x if self.gather is None else pad(x, (0, 1)).index_select(1, self.gather)

    def codes_of(self, outputs: Tensor) -> Tensor:
        """Unpacks some outputs in plain torch, to int32 [selected outputs, depth]."""
        tiles = self.words.unflatten(1, (-1, 8, 4, 2, 2, 2))
        words = tiles[outputs // FRAGMENT, :, outputs % 8, :, :, outputs // 8 % 2]
        words = words.transpose(2, 3).flatten(2)[:, :, None]
        shifts = torch.arange(0, 16, self.bits, dtype=torch.int32, device=words.device)
        codes: Tensor = words >> shifts[:, None] & 2**self.bits - 1
        return codes.flatten(1)[:, : self.depth]

    def scales_of(self, outputs: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Float32 [selected outputs, groups], such that weight = value * scale + offset."""
        pairs = as_pairs(self.scales.T[outputs]).reshape(-1).view(self.dtype)
        scales, offsets = pairs.view(-1, len(self.scales), 2).float().unbind(-1)
        offsets = offsets * scales if self.codes == "zero points" else offsets
        return scales * self.unit, offsets * self.unit

    def rows(self, outputs: Tensor) -> Tensor:
        """Dequantizes some outputs in plain torch, to float32 [selected outputs, inputs]."""
        codes = self.codes_of(outputs).unflatten(1, (-1, self.group))
        if self.codes == "floats":
            values = minifloats(codes, self.bits)
        else:
            values = iq4_values(codes) if self.codes == "table" else codes - 2 ** (self.bits - 1)
        scales, offsets = self.scales_of(outputs)
        rows: Tensor = (values * scales[..., None] + offsets[..., None]).flatten(1)
        if self.gather is None:
            return rows
        columns = self.gather.long().expand_as(rows)
        return rows.new_zeros(len(rows), self.shape[1] + 1).scatter_(1, columns, rows)[:, :-1]


@dataclass(frozen=True)
class Fp8Matrix:
    """FP8 weights as the checkpoint has them, which is how FP8 tensor cores take them."""

    codes: Tensor  # float8_e4m3fn [outputs, inputs]
    scales: Tensor  # float32 [groups, outputs]
    shape: tuple[int, int]
    group: int  # inputs that share a scale
    dtype: torch.dtype  # of the activations, before they are rounded
    bits: int = 8

    @classmethod
    def of(
        cls, weight: QuantizedWeight, device: torch.device, dtype: torch.dtype
    ) -> "Fp8Matrix | None":
        """None unless the weights are FP8, with one scale for a row or for every 128 inputs."""
        (outputs, inputs), groups = weight.shape, weight.groups
        group = inputs if (groups == groups[0]).all() else FP8_GROUP
        whole = torch.equal(groups[::group].repeat_interleave(group)[:inputs], groups)
        if not (weight.floats and weight.bits == 8 and whole) or inputs % 16:
            return None
        codes = weight.codes.to(device, copy=True).contiguous().view(torch.float8_e4m3fn)
        scales = weight.scales[:, groups[::group]].T.contiguous().to(device)
        return cls(codes, scales, (outputs, inputs), group, dtype)

    def packed(self) -> Packed:
        groups = torch.arange(self.shape[1]) // self.group
        weight = QuantizedWeight.of_floats(self.codes.view(torch.uint8), self.scales.T, groups, 8)
        return Packed.of(weight, self.codes.device, self.dtype)

    def rows(self, outputs: Tensor) -> Tensor:
        """Dequantizes some outputs in plain torch, to float32 [selected outputs, inputs]."""
        scales = self.scales.T[outputs].repeat_interleave(self.group, 1)[:, : self.shape[1]]
        return minifloats(self.codes.view(torch.uint8)[outputs], 8) * scales


CudaWeight: TypeAlias = Tensor | Packed | Fp8Matrix


@dataclass(frozen=True)
class Part:
    """Neighbouring outputs of a matrix that are stored in one format."""

    weight: CudaWeight
    bias: Tensor | None
    gain: Tensor | None = None  # of a RotatedWeight, whose inputs are rotated first


@dataclass(frozen=True)
class StackedExperts:
    """The same projection of every expert, stacked along a new first axis.

    The fields are those of `Packed`. For float weights, `words` holds the weights and `scales` is
    None.
    """

    words: Tensor
    bias: Tensor | None
    shape: tuple[int, int]
    dtype: torch.dtype
    scales: Tensor | None = None
    units: Tensor | None = None
    gather: Tensor | None = None
    depth: int = 0
    bits: int = 16
    group: int = 0
    codes: Codes = "floats"
    gain: Tensor | None = None

    @classmethod
    def of(cls, parts: Sequence[Part]) -> "StackedExperts":
        # The grouped matmul takes 16-bit activations only.
        weights = [
            p.weight.packed() if isinstance(p.weight, Fp8Matrix) else p.weight for p in parts
        ]
        biases = [p.bias for p in parts if p.bias is not None]
        bias, shape = torch.stack(biases) if biases else None, weights[0].shape
        kinds = {(w.shape, w.bits, w.codes) if isinstance(w, Packed) else w.shape for w in weights}
        if len(kinds) > 1:
            raise LoadError(
                "on a GPU, a layer's experts must all be quantized alike; "
                "use another export, or --kernels cpu"
            )
        if not (packed := [w for w in weights if isinstance(w, Packed)]):
            dense = torch.stack([w for w in weights if isinstance(w, Tensor)])
            return cls(dense, bias, (shape[0], shape[1]), dense.dtype)

        # With act-order under tensor parallelism, each expert has its own group size and depth.
        # They are padded to a common layout.
        first, group = packed[0], math.gcd(*(w.group for w in packed))
        depth, device = max(w.depth for w in packed), first.words.device

        def stacked(tensors: list[Tensor], fill: int = 0) -> Tensor:
            longest = max(tensors, key=Tensor.numel)
            out = longest.new_full((len(tensors), *longest.shape), fill)
            for row, tensor in zip(out, tensors, strict=True):
                row[tuple(map(slice, tensor.shape))] = tensor
            return out

        alike = len({w.scales.dtype for w in packed}) == 1
        tables = [(w.scales if alike else as_pairs(w.scales), w.group // group) for w in packed]
        gains = [p.gain for p in parts if p.gain is not None]
        in_order = torch.arange(shape[1], dtype=torch.int32, device=device)
        gathers = [in_order if w.gather is None else w.gather for w in packed]
        return cls(
            stacked([w.words for w in packed]),
            bias,
            first.shape,
            first.dtype,
            stacked([scales.repeat_interleave(times, 0) for scales, times in tables]),
            torch.tensor([w.unit for w in packed]).to(device),
            stacked(gathers, shape[1]) if any(w.gather is not None for w in packed) else None,
            depth, first.bits, group, first.codes,
            torch.stack(gains) if gains else None,
        )  # fmt: skip

    def __getitem__(self, expert: int) -> Part:
        """A view of one expert, for the plain torch fallback."""
        bias = None if self.bias is None else self.bias[expert]
        if self.scales is None or self.units is None:
            return Part(self.words[expert], bias)
        weight = Packed(
            self.words[expert], self.scales[expert], float(self.units[expert]),
            None if self.gather is None else self.gather[expert],
            self.shape, self.bits, self.group, self.codes, self.dtype,
        )  # fmt: skip
        return Part(weight, bias, None if self.gain is None else self.gain[expert])
