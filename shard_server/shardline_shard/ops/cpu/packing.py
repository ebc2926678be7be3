"""Repacks weights for the CPU kernels.

Outputs go in panels as wide as two vector registers, so that a product needs no sum across lanes
and a thread reads one unbroken stream.

A float or FP8 panel is [input, output]. In bfloat16 the two vectors' outputs alternate, so that a
shift widens one and a mask the other. Any other panel is a run of groups, each of them:

    float16 scale [output], uint8 zero point or float16 offset [output], codes [word, output, 4]

An 8-bit word holds four consecutive inputs. A 4-bit word holds eight: the first four in the low
halves of its bytes, the next four in the high halves.

Where bfloat16 is multiplied as 16-bit integers, a panel is instead

    uint8 exponent of the step [block, output], padding to 64 bytes, bfloat16 [input / 2, output, 2]
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardline_shard.ops.cpu import _kernels
from shardline_shard.ops.cpu.memory import Arena
from shardline_shard.weights.regroup import regroup
from shardline_shard.weights.types import QuantizedWeight, Weight

STORAGE = {
    torch.float32: _kernels.Storage.f32,
    torch.float16: _kernels.Storage.f16,
    torch.bfloat16: _kernels.Storage.bf16,
}
_SHORT_BLOCK = 64
_WEIGHT_LENGTH = 65500  # of a block, in steps; see csrc/kernels/short_panel.h
_CHUNK = 1 << 20  # weights that are widened at once


@dataclass(frozen=True)
class Packed:
    native: _kernels.Matrix
    outputs: int
    inputs: int
    memory: tuple[Tensor | None, ...]  # what `native` points into


def pack(
    weight: Weight, bias: Tensor | None, panel: int, arena: Arena, shorts: bool = False
) -> Packed:
    outputs, inputs = weight.shape
    if bias is not None:
        bias = pad(bias, (0, -outputs % panel))
    gather = scales = None
    depth, group, block, first_group, zero_step, unit = inputs, 0, 0, 0, 0.0, 1.0
    if isinstance(weight, Tensor) and weight.dtype == torch.bfloat16 and shorts:
        group = block = _SHORT_BLOCK
        depth += -inputs % block
        data, storage = _pack_blocks(weight, depth, panel, arena), _kernels.Storage.bf16_blocks
    elif isinstance(weight, Tensor):
        data, storage = _pack_float(weight, panel, arena), STORAGE[weight.dtype]
    elif weight.floats and weight.bits == 8:
        data, storage = _pack_float(weight.codes, panel, arena), _kernels.Storage.e4m3
        sources, counts = weight.groups.unique_consecutive(return_counts=True)
        scales = pad(weight.scales[:, sources].T, (0, -outputs % (2 * panel))).contiguous()
        group, first_group = int(counts.max()), int(counts[0])
    else:
        storage = _kernels.Storage["e2m1" if weight.floats else f"u{weight.bits}"]
        if weight.floats:  # the kernel's table gives twice the value, plus 12
            weight = replace(weight, scales=weight.scales / 2, zeros=weight.zeros + 12)
        group, sources, gather = regroup(weight.groups, weight.bits)
        halves, zeros, unit = weight.halved()
        weight = replace(weight, scales=halves, zeros=zeros)
        data = _pack_quantized(weight, sources, gather, panel, arena)
        depth, block = len(sources) * group, 16 if group % 32 else 32
        zero_step = 0 if weight.has_offsets else weight.zero_step
    native = _kernels.Matrix(
        data, storage, outputs, inputs, depth, group, block, zero_step, unit,
        gather, bias, scales, first_group,
    )  # fmt: skip
    return Packed(native, outputs, inputs, (data, gather, bias, scales))


def _pack_float(weight: Tensor, panel: int, arena: Arena) -> Tensor:
    outputs, inputs = weight.shape
    whole, rest = divmod(outputs, panel)
    # The kernel takes panels two at a time.
    data = arena.take((-(-outputs // (2 * panel)) * 2, inputs, panel), weight.dtype)
    # As [panel, vector, lane, input].
    if weight.dtype == torch.bfloat16:
        target = data.unflatten(2, (-1, 2)).permute(0, 3, 2, 1)
    else:
        target = data.unflatten(2, (2, -1)).permute(0, 2, 3, 1)
    target[:whole] = weight[: whole * panel].reshape(target[:whole].shape)
    if rest:
        last = weight.new_zeros(panel, inputs)
        last[:rest] = weight[whole * panel :]
        target[whole] = last.view(target.shape[1:])
    return data


def _pack_blocks(weight: Tensor, depth: int, panel: int, arena: Arena) -> Tensor:
    steps = depth // _SHORT_BLOCK * panel
    header = steps + -steps % 64
    data = arena.take((-(-len(weight) // panel), header + 2 * depth * panel), torch.uint8)
    each = -(-_CHUNK // (depth * panel))
    for rows, target in zip(weight.split(each * panel), data.split(each), strict=True):
        rows = pad(rows, (0, depth - rows.shape[1], 0, -len(rows) % panel)).contiguous()
        blocks = rows.view(len(target), panel, -1, _SHORT_BLOCK).float()
        least = torch.maximum(blocks.norm(dim=3) / _WEIGHT_LENGTH, blocks.abs_().amax(3) / 32767)
        # The next power of two; infinity where a weight is not finite. Squares vanish below 2^-64.
        exponents = (least.clamp(min=2**-64).view(torch.int32) >> 23 & 0xFF).add(1).clamp(max=255)
        target[:, :steps] = exponents.transpose(1, 2).flatten(1)
        words = rows.view(torch.int32).view(len(target), panel, -1).transpose(1, 2)
        target[:, header:].view(torch.int32).unflatten(1, (-1, panel)).copy_(words)
    return data


def _pack_quantized(
    weight: QuantizedWeight,
    sources: Tensor,
    gather: Tensor | None,
    panel: int,
    arena: Arena,
) -> Tensor:
    def panels(x: Tensor) -> Tensor:
        """[outputs, groups, n] as [panels, groups, n, panel]"""
        x = pad(x, (0, 0, 0, 0, 0, -len(x) % panel)) if len(x) % panel else x
        return torch.unflatten(x, 0, (-1, panel)).permute(0, 2, 3, 1)

    outputs, count = weight.shape[0], len(sources)
    codes = weight.codes if gather is None else weight.codes[:, gather.clamp(min=0)]
    words = codes.contiguous().view(-1).view(torch.int32).view(outputs, count, -1)
    if weight.bits == 4:
        words = words[..., ::2] | words[..., 1::2] << 4
    sizes = [2 * panel, weight.zeros.itemsize * panel, 4 * words.shape[2] * panel]
    data = arena.take((-(-outputs // panel), count, sum(sizes)), torch.uint8)
    scales, zeros, body = data.split(sizes, dim=2)
    scales.view(torch.float16).copy_(panels(weight.scales[:, sources, None])[:, :, 0])
    zeros.view(weight.zeros.dtype).copy_(panels(weight.zeros[:, sources, None])[:, :, 0])
    body.view(torch.int32).unflatten(2, (-1, panel)).copy_(panels(words))
    return data
