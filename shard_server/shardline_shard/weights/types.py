"""The weight types that every reader gives and every back end packs."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

NVFP4_BLOCK, MXFP4_BLOCK = 16, 32  # inputs that share a scale
# What the codes of GGUF's IQ4_NL and IQ4_XS stand for.
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
IQ4_WORDS: tuple[int, int] = struct.unpack("<2q", struct.pack("16b", *IQ4_VALUES))  # a byte each


def minifloats(codes: Tensor, bits: int) -> Tensor:
    """Decodes FP4 (e2m1) or FP8 (e4m3fn) codes to float32."""
    if bits == 8:
        return codes.to(torch.uint8).view(torch.float8_e4m3fn).float()
    # Moves the bits into a float16, whose exponent bias is larger by 14.
    wide = codes.to(torch.int16)
    return ((wide & 7) << 9 | (wide & 8) << 12).view(torch.float16).float() * 2**14


def iq4_values(codes: Tensor) -> Tensor:
    """Decodes IQ4 codes to float32."""
    # The table is computed on the device, because a CUDA graph cannot capture a copy to it.
    indices = torch.arange(16, device=codes.device)
    table = torch.where(indices < 8, *IQ4_WORDS) >> indices % 8 * 8
    return table.to(torch.int8).float()[codes.int()]


@dataclass(frozen=True)
class QuantizedWeight:
    """weight[n, k] = scales[n, g] * (codes[n, k] - zeros[n, g] * zero_step), for g = groups[k].

    Every quantized format is read into this form without loss. It takes a whole byte for each code,
    so it is kept only until a back end has packed it.
    """

    codes: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # float32 [outputs, groups]
    zeros: Tensor  # uint8 [outputs, groups]; or float32 offsets, which are added after scaling
    groups: Tensor  # int64 [inputs]: the group of each input
    bits: Literal[4, 8]  # 2-bit and 3-bit codes count as 4, and 5-bit and 6-bit ones as 8
    zero_step: float = 1.0  # below 1, zero points can be fractions
    # The codes are FP4 or FP8, and the zeros are 0. FP4 is NVFP4 if it has `tensor_scales`.
    # Otherwise it is MXFP4, whose scales are powers of two.
    floats: bool = False
    nonlinear: bool = False  # the codes stand for IQ4_VALUES, and the zeros are 0
    # A back end may use these three to store the weight in fewer bytes, or ignore them.
    used_bits: int | None = None  # of a code, where it is known to have fewer than `bits`
    # For a K-quant (super_blocks.py): float16 [outputs, super-blocks, scale | any min_scale]. The
    # scales and offsets are whole multiples of these, and cover whole super-blocks.
    super_scales: Tensor | None = None
    # For NVFP4: float32 [outputs, 1]. Each of an output's scales is this times an FP8 number.
    tensor_scales: Tensor | None = None

    @classmethod
    def of_floats(
        cls, codes: Tensor, scales: Tensor, groups: Tensor, bits: Literal[4, 8]
    ) -> "QuantizedWeight":
        zeros = torch.zeros_like(scales, dtype=torch.uint8)
        return cls(codes, scales, zeros, groups, bits, floats=True)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def code_bits(self) -> int:
        return self.used_bits or self.bits

    @property
    def has_offsets(self) -> bool:
        return self.zeros.is_floating_point()

    def __getitem__(self, rows: Tensor | slice) -> "QuantizedWeight":
        return replace(self, **{name: x[rows] for name, x in self.by_output().items()})

    def by_output(self) -> dict[str, Any]:
        """The tensors that have a row for each output, by the name of their field."""
        names = ("codes", "scales", "zeros", "super_scales", "tensor_scales")
        return {name: x for name in names if (x := getattr(self, name)) is not None}

    def dequantize(self) -> Tensor:
        if self.nonlinear:
            values = iq4_values(self.codes)
        else:
            values = minifloats(self.codes, self.bits) if self.floats else self.codes.float()
        scales, zeros = self.scales[:, self.groups], self.zeros[:, self.groups]
        if self.has_offsets:
            return values * scales + zeros
        return (values - zeros.float() * self.zero_step) * scales

    def to_float16(self) -> tuple[Tensor, Tensor, float]:
        """Gives (scales, zeros, unit), with the scales and any offsets as float16.

        They are divided by `unit`, a power of two that brings them into float16's range.
        """
        floats = [self.scales, self.zeros] if self.has_offsets else [self.scales]
        abs_max = max(float(x.abs().max()) for x in floats)
        unit = 2.0 ** (math.frexp(abs_max)[1] - 15)
        zeros = (self.zeros / unit).half() if self.has_offsets else self.zeros
        return (self.scales / unit).half(), zeros, unit


# A float weight is a plain tensor [outputs, inputs].
Weight: TypeAlias = Tensor | QuantizedWeight


def fuse(weights: Sequence[Weight]) -> list[Weight]:
    """Concatenates neighbouring weights along their outputs, where their type and groups match."""
    runs: list[list[Weight]] = []
    for weight in weights:
        if runs and _can_fuse(runs[-1][0], weight):
            runs[-1].append(weight)
        else:
            runs.append([weight])
    return [run[0] if len(run) == 1 else _concatenate(run) for run in runs]


def with_biases(weights: list[Weight], bias: Tensor | None) -> list[tuple[Weight, Tensor | None]]:
    """Splits the bias of weights whose outputs lie side by side, and pairs each with its slice."""
    if bias is None:
        return [(weight, None) for weight in weights]
    return list(zip(weights, bias.split([weight.shape[0] for weight in weights]), strict=True))


def _can_fuse(a: Weight, b: Weight) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype == b.dtype
    kinds = {
        (w.code_bits, w.zero_step, w.floats, w.nonlinear, w.has_offsets, *w.by_output())
        for w in (a, b)
    }
    same_groups = a.scales.shape[1] == b.scales.shape[1] and torch.equal(a.groups, b.groups)
    return len(kinds) == 1 and same_groups


def _concatenate(run: list[Weight]) -> Weight:
    quantized = [weight for weight in run if isinstance(weight, QuantizedWeight)]
    if not quantized:
        return torch.cat([weight for weight in run if isinstance(weight, Tensor)])
    parts = [weight.by_output() for weight in quantized]
    joined: dict[str, Any] = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return replace(quantized[0], **joined)
