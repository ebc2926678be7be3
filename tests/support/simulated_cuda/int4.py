"""torch's int4 matmul. It demands what aten/src/ATen/native/cuda/int4mm.cu does, and raises
RuntimeError where that would, or where that would read the wrong memory."""

import torch

aten = torch.ops.aten
_SCRAMBLE = 0x5A  # the layout is private, so nothing else may find the codes in it


def convert(pairs, inner_tiles):
    torch._check(pairs.dim() == 2 and pairs.dtype == torch.uint8 and pairs.is_contiguous())
    torch._check(inner_tiles in (2, 4, 8) and 2 * pairs.shape[1] % (16 * inner_tiles) == 0)
    pairs = torch.nn.functional.pad(pairs, (0, 0, 0, -len(pairs) % 8))
    return (pairs ^ _SCRAMBLE).view(torch.int32).view(len(pairs) // 8, -1, 32, inner_tiles // 2)


def matmul(x, words, group, scales):
    outputs, inputs = 8 * len(words), x.shape[1]
    torch._check(x.dim() == 2 and x.dtype == torch.bfloat16 and x.is_contiguous())
    torch._check(words.dim() == 4 and words.dtype == torch.int32 and words.is_contiguous())
    torch._check(words.shape[1] * words.shape[3] * 32 == inputs and words.shape[2] == 32)
    torch._check(group in (32, 64, 128, 256) and inputs % group == 0)
    torch._check(scales.shape == (inputs // group, outputs, 2))
    torch._check(scales.dtype == torch.bfloat16 and scales.is_contiguous())
    pairs = words.view(outputs, -1).view(torch.uint8) ^ _SCRAMBLE
    codes = torch.stack([pairs >> 4, pairs & 15], -1).view(outputs, -1, group)
    scale, offset = scales.float().transpose(0, 1).split(1, -1)
    weight = ((codes.float() - 8) * scale + offset).bfloat16().flatten(1)
    return (x.float() @ weight.float().T).bfloat16()


STAND_INS = {
    aten._convert_weight_to_int4pack.default: convert,
    aten._weight_int4pack_mm.default: matmul,
}
