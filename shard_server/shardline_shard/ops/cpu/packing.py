"""Repacks weights for the CPU kernels.

Outputs go in panels as wide as two vector registers, so that a product needs no sum across lanes
and a thread reads one unbroken stream.

A float panel is [input, output]. A quantized panel is a run of groups, each of them:

    float16 scale [output], uint8 zero point [output], codes [word, output, 4 bytes]

An 8-bit word holds four consecutive inputs. A 4-bit word holds eight: the first four in the low
halves of its bytes, the next four in the high halves.
"""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class Packed:
    native: _kernels.Matrix
    outputs: int
    inputs: int
    memory: tuple[Tensor | None, ...]  # what `native` points into


def pack(weight: Weight, bias: Tensor | None, panel: int, arena: Arena) -> Packed:
    outputs, inputs = weight.shape
    if bias is not None:
        bias = pad(bias, (0, -outputs % panel))
    if isinstance(weight, Tensor):
        data, gather = _pack_float(weight, panel, arena), None
        storage, layout = STORAGE[weight.dtype], (inputs, 0, 0, 0.0)
    else:
        size, sources, gather = regroup(weight.groups, weight.bits)
        data = _pack_quantized(weight, size, sources, gather, panel, arena)
        storage = _kernels.Storage.u4 if weight.bits == 4 else _kernels.Storage.u8
        layout = (len(sources) * size, size, 16 if size % 32 else 32, weight.zero_step)
    native = _kernels.Matrix(data, storage, outputs, inputs, *layout, gather, bias)
    return Packed(native, outputs, inputs, (data, gather, bias))


def _pack_float(weight: Tensor, panel: int, arena: Arena) -> Tensor:
    outputs, inputs = weight.shape
    whole, rest = divmod(outputs, panel)
    # The kernel takes panels two at a time.
    data = arena.take((-(-outputs // (2 * panel)) * 2, inputs, panel), weight.dtype)
    data[:whole] = weight[: whole * panel].unflatten(0, (whole, panel)).transpose(1, 2)
    if rest:
        data[whole, :, :rest] = weight[whole * panel :].T
    return data


def _pack_quantized(
    weight: QuantizedWeight,
    size: int,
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
    data = arena.take((-(-outputs // panel), count, (3 + 4 * words.shape[2]) * panel), torch.uint8)
    scales, zeros, body = data.split([2 * panel, panel, 4 * words.shape[2] * panel], dim=2)
    scales.view(torch.float16).copy_(panels(weight.scales[:, sources, None])[:, :, 0])
    zeros.copy_(panels(weight.zeros[:, sources, None])[:, :, 0])
    body.view(torch.int32).unflatten(2, (-1, panel)).copy_(panels(words))
    return data
