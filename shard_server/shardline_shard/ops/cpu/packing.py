"""Repacks weights [outputs, inputs] into the layouts that the CPU matmuls read.

The outputs are divided into panels, each as wide as two vector registers. With one output in each
SIMD lane, a matmul needs no horizontal sums, and a thread reads a panel as one contiguous stream.

A float or FP8 panel is [input, output]. In bfloat16 the two vectors' outputs are interleaved, so
that a shift widens one vector to float32 and a mask the other.

An integer panel is a series of quantization groups. Each group is

    float16 scale [output], uint8 zero point or float16 offset [output], codes [word, output, 4]

A word is four bytes. At 8 bits it holds four consecutive inputs. At 4 bits it holds eight: the
first four in the low nibbles, and the next four in the high nibbles. At 5 bits, four such words are
followed by one with their fifth bits (bit_planes.py). super_blocks.py has the panels of K-quants,
and tables.py those of FP4 and IQ4.

A panel of a RotatedWeight has the same words, and those of each sub-block follow its int8
sub-scale [output]. Where the kernels keep two 16-bit sums in a lane, they take two sub-blocks at
once: int8 sub-scale [output, 2], then words whose two halves are from one sub-block each.

Where bfloat16 is multiplied as int16 (csrc/kernels/int16_panel.h), each block of 64 inputs has a
scale that is a power of two, and a panel is

    uint8 scale exponent [block, output], padding to 64 bytes, 12 bits for each weight
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_shard.ops.cpu import _kernels
from shardline_shard.ops.cpu.bit_planes import to_planes
from shardline_shard.ops.cpu.memory import Arena
from shardline_shard.ops.cpu.super_blocks import pack_super_blocks, skipped_inputs
from shardline_shard.ops.cpu.tables import table_scales
from shardline_shard.weights.regroup import regroup
from shardline_shard.weights.rotated import SUB_BLOCK, RotatedWeight
from shardline_shard.weights.super_blocks import SUPER_BLOCK
from shardline_shard.weights.types import Weight

STORAGE = {
    torch.float32: _kernels.Storage.f32,
    torch.float16: _kernels.Storage.f16,
    torch.bfloat16: _kernels.Storage.bf16,
}
_INT16_BLOCK_SIZE = 64
# The limit on the 2-norm of a block of weights as int16; see csrc/kernels/int16_panel.h.
_WEIGHT_NORM = 65500
_MAX_TABLE_WIDTH = 1 << 16  # a small weight's column is stored in 16 bits
_CHUNK_WEIGHTS = 1 << 20  # weights converted to float32 at a time, to bound the memory used


@dataclass(frozen=True)
class PackedMatrix:
    """A weight in the kernels' layout. `native` is valid only while this object is alive."""

    native: _kernels.Matrix
    outputs: int
    inputs: int
    memory: tuple[Tensor | None, ...]  # what `native` points into
    is_table: bool


def pack(
    weight: Weight,
    bias: Tensor | None,
    device: _kernels.Device,
    arena: Arena,
    use: Literal["matmul", "float matmul", "table"] = "matmul",
) -> PackedMatrix:
    """Copies a weight into `arena`. A table's rows can also be looked up.

    bfloat16 is multiplied as int16 where that is faster, unless a float matmul is asked for.
    """
    panel_width = device.panel_width
    outputs, inputs = weight.shape
    if bias is not None:
        bias = pad(bias, (0, -outputs % panel_width))
    gather = scales = small_starts = small_weights = None
    depth, group_size, activation_block, first_group_size, zero_step, global_scale = (
        inputs,
        0,
        0,
        0,
        0.0,
        1.0,
    )
    as_int16 = device.has_int16_dot and use != "float matmul"
    as_int16 &= use != "table" or inputs <= _MAX_TABLE_WIDTH
    if isinstance(weight, Tensor) and weight.dtype == torch.bfloat16 and as_int16:
        group_size = activation_block = _INT16_BLOCK_SIZE
        depth += -inputs % activation_block
        data, storage = (
            _pack_bf16_blocks(weight, depth, device, arena),
            _kernels.Storage.bf16_blocks,
        )
        if use == "table":
            small_starts, small_weights = _small_weights(weight, data, panel_width)
    elif isinstance(weight, Tensor):
        data, storage = _pack_float(weight, panel_width, arena), STORAGE[weight.dtype]
    elif weight.floats and weight.bits == 8:
        data, storage = _pack_float(weight.codes, panel_width, arena), _kernels.Storage.e4m3
        source_groups, counts = weight.groups.unique_consecutive(return_counts=True)
        scales = pad(
            weight.scales[:, source_groups].T, (0, -outputs % (2 * panel_width))
        ).contiguous()
        group_size, first_group_size = int(counts.max()), int(counts[0])
    elif weight.super_scales is not None:
        data = pack_super_blocks(weight, device, arena)
        storage, skipped = _kernels.Storage[f"q{weight.code_bits}_k"], skipped_inputs(weight)
        group_size = activation_block = SUPER_BLOCK
        first_group_size = SUPER_BLOCK - skipped
        depth += skipped + -(skipped + inputs) % SUPER_BLOCK
    elif weight.floats or weight.nonlinear:
        storage, activation_block, stored, global_scale, by_output = table_scales(weight)
        group_size, source_groups, gather = regroup(weight.groups, 4, activation_block)
        data = _pack_groups(weight.codes, 4, [stored], source_groups, gather, panel_width, arena)
        depth = len(source_groups) * group_size
        scales = None if by_output is None else pad(by_output, (0, -outputs % panel_width))
    else:
        group_size, source_groups, gather = regroup(weight.groups, weight.bits)
        bits = 5 if weight.code_bits == 5 and group_size % 32 == 0 else weight.bits
        storage = _kernels.Storage[f"u{bits}"]
        halves, zeros, global_scale = weight.to_float16()
        headers = [halves, zeros]
        data = _pack_groups(weight.codes, bits, headers, source_groups, gather, panel_width, arena)
        depth = len(source_groups) * group_size
        # Beside 4-bit weights, the rounding of a long block of activations is small.
        blocks = (128, 64, 32, 16) if storage == _kernels.Storage.u4 else (32, 16)
        activation_block = next(block for block in blocks if group_size % block == 0)
        zero_step = 0 if weight.has_offsets else weight.zero_step
    native = _kernels.Matrix(
        data, storage, outputs, inputs, depth, group_size, activation_block, zero_step,
        global_scale, gather, bias, scales, first_group_size, small_starts, small_weights, None,
    )  # fmt: skip
    memory = data, gather, bias, scales, small_starts, small_weights
    return PackedMatrix(native, outputs, inputs, memory, use == "table")


def pack_rotated(
    weight: RotatedWeight, bias: Tensor | None, device: _kernels.Device, arena: Arena
) -> PackedMatrix:
    (outputs, inputs), depth = weight.shape, weight.codes.shape[1] * 2
    panel_width, padding = device.panel_width, -outputs % device.panel_width
    together = device.sums_per_lane  # sub-blocks that share a word
    block = SUB_BLOCK * together

    def panels(x: Tensor) -> Tensor:
        """From [outputs, blocks * together * n] to [panels, blocks, n, output, together]."""
        x = pad(x, (0, 0, 0, padding)) if padding else x
        x = x.view(len(x) // panel_width, panel_width, depth // block, together, -1)
        return x.permute(0, 2, 4, 1, 3)

    sizes = [panel_width * together, panel_width * block // 2]
    data = arena.take(((outputs + padding) // panel_width, depth // block, sum(sizes)), torch.uint8)
    headers, body = data.split(sizes, dim=2)
    headers.view(torch.int8).unflatten(2, (1, -1, together)).copy_(panels(weight.sub_scales))
    unit = torch.int16 if together == 2 else torch.int32
    for lane_part in range(together):  # torch copies long runs much faster than pairs
        target = body.view(unit).unflatten(2, (-1, panel_width, together))
        target[..., lane_part] = panels(weight.codes.view(unit))[..., lane_part]
    scales, gain = pad(weight.scales, (0, padding)), weight.gain.clone()
    bias = None if bias is None else pad(bias, (0, padding))
    native = _kernels.Matrix(
        data, _kernels.Storage.rotated, outputs, inputs, depth, block,
        block, 0, 1, None, bias, scales, 0, None, None, gain,
    )  # fmt: skip
    return PackedMatrix(native, outputs, inputs, (data, bias, scales, gain), False)


def _pack_float(weight: Tensor, panel_width: int, arena: Arena) -> Tensor:
    outputs, inputs = weight.shape
    full_panels, remainder = divmod(outputs, panel_width)
    # The kernel takes two panels at a time, so their number is rounded up to even.
    data = arena.take((-(-outputs // (2 * panel_width)) * 2, inputs, panel_width), weight.dtype)
    # View the destination as [panel, vector, lane, input], which is the order of `weight`.
    if weight.dtype == torch.bfloat16:
        target = data.unflatten(2, (-1, 2)).permute(0, 3, 2, 1)
    else:
        target = data.unflatten(2, (2, -1)).permute(0, 2, 3, 1)
    target[:full_panels] = weight[: full_panels * panel_width].reshape(target[:full_panels].shape)
    if remainder:
        last = weight.new_zeros(panel_width, inputs)
        last[:remainder] = weight[full_panels * panel_width :]
        target[full_panels] = last.view(target.shape[1:])
    return data


def _pack_bf16_blocks(weight: Tensor, depth: int, device: _kernels.Device, arena: Arena) -> Tensor:
    panel_width = device.panel_width
    num_scales = depth // _INT16_BLOCK_SIZE * panel_width
    header = num_scales + -num_scales % 64
    data = arena.take(
        (-(-len(weight) // panel_width), header + depth * panel_width * 3 // 2), torch.uint8
    )
    chunk_panels = -(-_CHUNK_WEIGHTS // (depth * panel_width))
    for rows, target in zip(
        weight.split(chunk_panels * panel_width), data.split(chunk_panels), strict=True
    ):
        rows = pad(rows, (0, depth - rows.shape[1], 0, -len(rows) % panel_width)).contiguous()
        blocks = rows.view(len(target), panel_width, -1, _INT16_BLOCK_SIZE).float()
        min_scales = torch.maximum(blocks.norm(dim=3) / _WEIGHT_NORM, blocks.abs_().amax(3) / 32767)
        # Round up to a power of two, or to infinity if a weight is not finite. The floor is there
        # because the norm's squares underflow below 2^-64.
        exponents = (
            (min_scales.clamp(min=2**-64).view(torch.int32) >> 23 & 0xFF).add(1).clamp(max=255)
        )
        target[:, :num_scales] = exponents.transpose(1, 2).flatten(1)
        words = rows.view(torch.int32).view(len(target), panel_width, -1).transpose(1, 2)
        device.pack_int16(words.contiguous(), target)
    return data


def _small_weights(weight: Tensor, panels: Tensor, panel_width: int) -> tuple[Tensor, Tensor]:
    """The weights whose integer is under 128, and so may have lost bits; see Matrix in matrix.h.

    A matmul rounds them, by far less than bfloat16 rounds their neighbours. A lookup is exact.
    """
    inputs = weight.shape[1]
    blocks, step = -(-inputs // _INT16_BLOCK_SIZE), max(1, _CHUNK_WEIGHTS // inputs)
    exponents = panels[:, : blocks * panel_width].unflatten(1, (blocks, -1)).mT.flatten(0, 1)
    counts, entries = [torch.zeros(1, dtype=torch.int64)], []
    for rows, row_exponents in zip(
        weight.view(torch.int16).split(step), exponents[: len(weight)].split(step), strict=True
    ):
        scales = row_exponents.short().repeat_interleave(_INT16_BLOCK_SIZE, 1)[:, :inputs]
        sizes = rows & 0x7FFF
        # An infinite scale spoils its whole block.
        row, column = ((sizes >> 7 < scales + 7) & sizes.bool() | (scales == 255)).nonzero().T
        counts.append(row.bincount(minlength=len(rows)))
        entries.append(rows[row, column].int() << 16 | column.int())
    return torch.cat(counts).cumsum(0), torch.cat(entries)


def _pack_groups(
    codes: Tensor,
    bits: int,
    headers: list[Tensor],
    source_groups: Tensor,
    gather: Tensor | None,
    panel_width: int,
    arena: Arena,
) -> Tensor:
    """Each of `headers` is [outputs, groups], and a group's values go before its codes."""

    def panels(x: Tensor) -> Tensor:
        """Turns [outputs, groups, n] into [panels, groups, n, panel_width]."""
        x = pad(x, (0, 0, 0, 0, 0, -len(x) % panel_width)) if len(x) % panel_width else x
        return torch.unflatten(x, 0, (-1, panel_width)).permute(0, 2, 3, 1)

    outputs, num_groups = len(codes), len(source_groups)
    codes = codes if gather is None else codes[:, gather.clamp(min=0)]
    words = codes.contiguous().view(-1).view(torch.int32).view(outputs, num_groups, -1)
    if bits == 4:  # to_planes gives the same, with more temporaries
        words = words[..., ::2] | words[..., 1::2] << 4
    words = panels(words)
    if bits == 5:
        words = to_planes(words.contiguous().unflatten(2, (-1, 8)), bits).flatten(2, 3)
    sizes = [size * panel_width for size in (*(x.itemsize for x in headers), 4 * words.shape[2])]
    data = arena.take((-(-outputs // panel_width), num_groups, sum(sizes)), torch.uint8)
    *targets, body = data.split(sizes, dim=2)
    for target, header in zip(targets, headers, strict=True):
        target.view(header.dtype).copy_(panels(header[:, source_groups, None])[:, :, 0])
    body.view(torch.int32).unflatten(2, (-1, panel_width)).copy_(words)
    return data
