"""Rewrites a float checkpoint in each quantized format, bit by bit with Python's integers."""

import json
import shutil
from functools import partial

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


def _fp4(blocks, scales):
    """Gives the codes, two to a byte, and the float weight."""
    codes = ((blocks / scales[..., None])[..., None] - FP4).abs().argmin(-1)
    pairs = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
    return pairs, (FP4[codes] * scales[..., None]).flatten(-2)


def _mxfp4(weights):
    blocks = weights.mT.unflatten(2, (-1, 32))
    exponents = (blocks.abs().amax(-1) / 6).log2().ceil()
    pairs, dequantized = _fp4(blocks, exponents.exp2())
    return {"blocks": pairs, "scales": (exponents + 127).byte()}, dequantized.mT


def _compressed_mxfp4(weight):
    tensors, dequantized = _mxfp4(weight.T[None])
    packed = {"weight_packed": tensors["blocks"][0].flatten(1)}
    return packed | {"weight_scale": tensors["scales"][0]}, dequantized[0].T


def _nvfp4(weight, modelopt=False):
    blocks, outer = weight.unflatten(1, (-1, 16)), weight.abs().max() / (6 * 448)
    scales = (blocks.abs().amax(-1) / 6 / outer).clamp(max=448).to(torch.float8_e4m3fn)
    pairs, dequantized = _fp4(
        blocks, scales.float() * outer if modelopt else scales.float() / (1 / outer)
    )
    if modelopt:
        tensors = {"weight": pairs.flatten(1), "weight_scale_2": outer}
        tensors["input_scale"] = torch.tensor(0.01)
    else:
        tensors = {"weight_packed": pairs.flatten(1), "weight_global_scale": 1 / outer[None]}
        tensors["input_global_scale"] = torch.tensor([100.0])
    return tensors | {"weight_scale": scales}, dequantized


def _fp8(weight, scale_shape):
    """`scale_shape` is () for one scale. Otherwise it starts with -1, for the outputs."""
    scales = (weight.abs().amax(1, keepdim=True) if scale_shape else weight.abs().max()) / 448
    codes = (weight / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scales.view(scale_shape)}, codes.float() * scales


def _int8(weight):
    scales = (weight.abs().amax(1, keepdim=True) / 127.5).bfloat16()
    codes = (weight / scales).round().clamp(-128, 127).to(torch.int8)
    return {"weight": codes, "weight_scale": scales}, codes * scales.float()


NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
_INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
_modelopt_nvfp4 = partial(_nvfp4, modelopt=True)


def _compressed(layout, *groups):
    """A group is its targets, its weights' settings, and its own format."""
    keys = "targets", "weights", "format"
    named = {f"group_{i}": dict(zip(keys, group, strict=True)) for i, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": named}


def _mixed(**algorithms):
    layers = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    return {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}


# A function packs the matrices in the decoder blocks. A dict has one for each part of a module's
# name, of which the first that matches is taken, and it covers the embedding and the head too.
_FORMATS = {
    "gptq": (_gptq, {"bits": 4, "group_size": 32, "desc_act": True}),
    "awq": (_awq, {"bits": 4, "group_size": 32}),
    "fp8": (_block_fp8, {"weight_block_size": [64, 64], "fmt": "float8_e4m3fn"}),
    "mxfp4": (_mxfp4, {}),
    "nvfp4": ({"": _nvfp4}, _compressed("nvfp4-pack-quantized", (["Linear"], NVFP4, None))),
    "w8a8": ({"": _int8}, _compressed("int-quantized", (["Linear"], _INT8, None))),
    "mixed-precision": (
        {"q_proj": _int8, "embed": _compressed_mxfp4, "k_proj": _compressed_mxfp4, "": _nvfp4},
        _compressed(
            "mixed-precision",
            (["Linear"], NVFP4, "nvfp4-pack-quantized"),
            (["re:.*q_proj"], _INT8, "int-quantized"),
            (["Embedding", "re:.*k_proj"], _MXFP4, "mxfp4-pack-quantized"),
        ),
    ),
    "modelopt": (
        {"q_proj": partial(_fp8, scale_shape=()), "o_proj": partial(_fp8, scale_shape=(-1,))}
        | {"": _modelopt_nvfp4},
        _mixed(q_proj="FP8", o_proj="FP8_PER_CHANNEL_PER_TOKEN", lm_head="W4A16_NVFP4"),
    ),
    "fbgemm_fp8": (partial(_fp8, scale_shape=(-1, 1)), {"activation_scale_ub": 1200.0}),
}


def packer(method, name):
    pack = _FORMATS[method][0]
    return next(pack[part] for part in pack if part in name) if isinstance(pack, dict) else pack


def settings(method):
    return {"quant_method": method} | _FORMATS[method][1]


def quantize(method, folder, target):
    """Writes a quantized copy to `target`, and replaces the weights in `folder` with its
    dequantized ones.
    """
    torch.manual_seed(0)
    shutil.copytree(folder, target)
    (pack, config), float_weights = _FORMATS[method], {}

    def change(name, tensor):
        covered = ".layers." in name or ".h." in name or isinstance(pack, dict)
        wanted = tensor.ndim == (3 if method == "mxfp4" else 2) and "gate.weight" not in name
        if not (covered and wanted):
            return {name: tensor}
        weight, extra = tensor.float(), {}
        if method == "awq" and name.endswith("mlp.c_proj.weight"):
            scales = torch.rand(weight.shape[1]).half() + 0.5
            weight, extra = weight * scales, {name.replace("c_proj.weight", "act.scales"): scales}
        tensors, dequantized = packer(method, name)(weight)
        float_weights[name] = dequantized / scales if extra else dequantized
        stem = f"{name}_" if method == "mxfp4" else name.removesuffix("weight")
        return extra | {stem + suffix: value for suffix, value in tensors.items()}

    families.rewrite(target, change)
    families.rewrite(folder, lambda name, tensor: {name: float_weights.get(name, tensor).float()})
    if method == "modelopt":
        (target / "hf_quant_config.json").write_text(json.dumps(config))
    else:
        models.edit_json(target / "config.json", quantization_config=settings(method))
    return target
