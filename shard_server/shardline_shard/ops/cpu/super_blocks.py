"""Packs a K-quant into the panels of csrc/kernels/super_block_panel.h, at its size in the file.

A panel is a series of super-blocks. Each is

    float16 scale [output], float16 min_scale [output] if it has mins, fields, codes

The fields are the sub-scales and then any mins, as one run of bit planes. The codes are in runs of
32. Where the kernels keep two 16-bit sums in a lane, a step's two sub-blocks take turns, two codes
at a time. If a shard's inputs start or end inside a super-block, the unused steps are left out.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_shard.ops.cpu import _kernels
from shardline_shard.ops.cpu.bit_planes import to_planes
from shardline_shard.ops.cpu.memory import Arena
from shardline_shard.weights.super_blocks import FORMATS, SUPER_BLOCK
from shardline_shard.weights.types import QuantizedWeight

_CHUNK_WEIGHTS = 1 << 20  # packed at a time, so that the temporaries stay in the cache


def skipped_inputs(weight: QuantizedWeight) -> int:
    """How far into its first super-block the weight starts."""
    first = weight.groups[0]
    sub_block = FORMATS[weight.code_bits].sub_block
    return (int(first) + 1) * sub_block - int((weight.groups == first).sum())


def pack_super_blocks(weight: QuantizedWeight, device: _kernels.Device, arena: Arena) -> Tensor:
    (outputs, inputs), width, skipped = weight.shape, device.panel_width, skipped_inputs(weight)
    step = 2 * FORMATS[weight.code_bits].sub_block
    step_bytes = step * width * weight.code_bits // 8
    unused_before = skipped // step * step_bytes
    unused_after = -(skipped + inputs) % SUPER_BLOCK // step * step_bytes
    chunk_panels = -(-_CHUNK_WEIGHTS // (inputs * width))
    data = None
    for first in range(0, outputs, chunk_panels * width):
        rows = weight[first : first + chunk_panels * width]
        headers, codes = _headers(rows, width), _codes(rows, skipped, device)
        whole, header = torch.cat([headers, codes], 2).flatten(1), headers.shape[2]
        end = whole.shape[1] - unused_after
        if data is None:
            data = arena.take((-(-outputs // width), end - unused_before), torch.uint8)
        target = data[first // width :][:chunk_panels]
        target[:, :header] = whole[:, :header]
        target[:, header:] = whole[:, header + unused_before : end]
    assert data is not None
    return data


def _headers(weight: QuantizedWeight, width: int) -> Tensor:
    """uint8 [panels, super-blocks, bytes]."""
    assert weight.super_scales is not None
    format, blocks = FORMATS[weight.code_bits], weight.super_scales.shape[1]
    products = [weight.scales, weight.zeros] if format.has_mins else [weight.scales]
    fields = torch.stack([x.unflatten(1, (blocks, -1)) for x in products], 2)
    fields = (fields / weight.super_scales[..., None]).nan_to_num_(0, 0, 0).round_()
    fields += 0 if format.has_mins else 2 ** (format.field_bits - 1)
    # The kernel masks out a quad's even bytes for one step, and its odd bytes for the next.
    quads = fields.byte().view(len(fields), blocks, -1, 2, 2).mT.flatten(2).view(torch.int32)
    words = to_planes(_outputs_last(quads, width), format.field_bits)
    halves = _outputs_last(weight.super_scales, width)
    return torch.cat([_panels(halves, width), _panels(words, width)], 2)


def _codes(weight: QuantizedWeight, skipped: int, device: _kernels.Device) -> Tensor:
    """uint8 [panels, super-blocks, bytes]."""
    codes = pad(weight.codes, (skipped, -(skipped + weight.shape[1]) % SUPER_BLOCK)).contiguous()
    quads = _outputs_last(codes.view(torch.int32), device.panel_width)
    outputs = quads.shape[1]
    if device.sums_per_lane == 2:
        a, b = quads.view(-1, 2, FORMATS[weight.code_bits].sub_block // 4, outputs).unbind(1)
        quads = torch.stack([a & 0xFFFF | b << 16, a >> 16 | b & ~0xFFFF], 2)
    words = to_planes(quads.view(-1, SUPER_BLOCK // 32, 8, outputs), weight.code_bits)
    return _panels(words.flatten(1, 2), device.panel_width)


def _outputs_last(x: Tensor, width: int) -> Tensor:
    """Moves the first axis to the end, and pads it to whole panels."""
    moved = x.flatten(1).T.contiguous().unflatten(0, x.shape[1:])
    return pad(moved, (0, -len(x) % width)) if len(x) % width else moved


def _panels(x: Tensor, width: int) -> Tensor:
    """From [super-blocks, n, outputs] to uint8 [panels, super-blocks, bytes]."""
    by_panel = torch.unflatten(x, 2, (-1, width)).permute(2, 0, 1, 3)
    return by_panel.contiguous().flatten(2).view(torch.uint8)
