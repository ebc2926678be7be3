"""Runs in ModelOpt's own environment: quantizes a folder with each recipe.

Beside each result, it saves the float weights that its own library unpacks.
"""

import json
import sys

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM


def unpacked(tensors, name, shape):
    weight, scale = tensors[name], tensors.get(f"{name}_scale")
    if weight.dtype == torch.uint8:
        return NVFP4QTensor(shape, torch.float32, weight).dequantize(
            scale=scale, double_scale=tensors[f"{name}_scale_2"], block_sizes={-1: 16}
        )
    if weight.dtype == torch.float8_e4m3fn:
        return FP8QTensor(shape, torch.float32, weight).dequantize(scale=scale.view(-1, 1))
    return weight.float()


source, recipes = sys.argv[1], json.loads(sys.argv[2])
for target, (preset, *as_fp8) in recipes.items():
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    shapes = {name: x.shape for name, x in model.state_dict().items()}
    config = getattr(mtq, f"{preset}_CFG")
    fp8 = [{"quantizer_name": name, "cfg": {"num_bits": (4, 3), "axis": None}} for name in as_fp8]
    config = config | {"quant_cfg": config["quant_cfg"] + fp8}
    mtq.quantize(model, config, lambda model: model(torch.arange(2, 66)[None]))
    export_hf_checkpoint(model, export_dir=target)
    tensors = load_file(f"{target}/model.safetensors")
    weights = {name: unpacked(tensors, name, shape) for name, shape in shapes.items()}
    save_file(weights, f"{target}.safetensors")
