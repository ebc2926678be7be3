"""Rewrites a float checkpoint in each quantized format, bit by bit with Python's integers."""

import shutil

import torch

from support import families, models

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def stream(rows, bits, subtract=0):
    """Packs each row into little-endian int32 words, and takes `subtract` from each word."""
    words = []
    for row in rows.tolist():
        number = sum(value << i * bits for i, value in enumerate(row))
        words.append(
            [(number >> at) - subtract & 0xFFFFFFFF for at in range(0, len(row) * bits, 32)]
        )
    return torch.tensor(words).to(torch.int32)


def _four_bits(weight, groups):
    """Gives codes [inputs, outputs], zeros and scales [groups, outputs], and the float weight."""
    scales = torch.stack([weight[:, groups == g].abs().amax(1) / 7 for g in groups.unique()]).half()
    zeros = torch.randint(7, 9, scales.shape)
    codes = (weight.T / scales[groups]).round().long() + zeros[groups]
    return codes, zeros, scales, (scales[groups].float() * (codes - zeros[groups])).T


def _gptq(weight):
    # The seed is fixed, so modules with the same input have the same act-order, as in a real
    # export.
    order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
    groups = (torch.arange(weight.shape[1]) // 32)[order]
    codes, zeros, scales, dequantized = _four_bits(weight, groups)
    tensors = {"qweight": stream(codes.T, 4).T, "qzeros": stream(zeros - 1, 4)}
    return tensors | {"scales": scales, "g_idx": groups.int()}, dequantized


def _awq(weight):
    codes, zeros, scales, dequantized = _four_bits(weight, torch.arange(weight.shape[1]) // 32)
    order = [8 * word + i for word in range(len(weight) // 8) for i in (0, 2, 4, 6, 1, 3, 5, 7)]
    packed = {"qweight": stream(codes[:, order], 4), "qzeros": stream(zeros[:, order], 4)}
    return packed | {"scales": scales}, dequantized


def _block_fp8(weight):
    scales = torch.rand(-(-weight.shape[0] // 64), -(-weight.shape[1] // 64)) * 1e-3 + 2e-3
    full_scales = torch.kron(scales, torch.ones(64, 64))[: weight.shape[0], : weight.shape[1]]
    codes = (weight / full_scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * full_scales


def _mxfp4(weights):
    blocks = weights.mT.unflatten(2, (-1, 32))
    exponents = (blocks.abs().amax(-1) / 6).log2().ceil()
    codes = ((blocks / exponents.exp2()[..., None])[..., None] - FP4).abs().argmin(-1)
    pairs = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
    dequantized = (FP4[codes] * exponents.exp2()[..., None]).flatten(2).mT
    return {"blocks": pairs, "scales": (exponents + 127).byte()}, dequantized


_FORMATS = {
    "gptq": (_gptq, {"bits": 4, "group_size": 32, "desc_act": True}),
    "awq": (_awq, {"bits": 4, "group_size": 32}),
    "fp8": (_block_fp8, {"weight_block_size": [64, 64], "fmt": "float8_e4m3fn"}),
    "mxfp4": (_mxfp4, {}),
}


def quantize(method, folder, target):
    """Writes a quantized copy to `target`, and replaces the weights in `folder` with its
    dequantized ones.
    """
    torch.manual_seed(0)
    shutil.copytree(folder, target)
    (pack, config), float_weights = _FORMATS[method], {}

    def change(name, tensor):
        in_layer = ".layers." in name or ".h." in name
        wanted = tensor.ndim == (3 if method == "mxfp4" else 2) and "gate.weight" not in name
        if not (in_layer and wanted):
            return {name: tensor}
        weight, extra = tensor.float(), {}
        if method == "awq" and name.endswith("mlp.c_proj.weight"):
            scales = torch.rand(weight.shape[1]).half() + 0.5
            weight, extra = weight * scales, {name.replace("c_proj.weight", "act.scales"): scales}
        tensors, dequantized = pack(weight)
        float_weights[name] = dequantized / scales if extra else dequantized
        stem = f"{name}_" if method == "mxfp4" else name.removesuffix("weight")
        return extra | {stem + suffix: value for suffix, value in tensors.items()}

    families.rewrite(target, change)
    families.rewrite(folder, lambda name, tensor: {name: float_weights.get(name, tensor).float()})
    models.edit_json(target / "config.json", quantization_config=config | {"quant_method": method})
    return target
