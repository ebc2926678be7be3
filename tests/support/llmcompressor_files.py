"""Runs in llmcompressor's own environment: quantizes a folder with each recipe.

Beside each result, it saves the float weights that its own library unpacks.
"""

import json
import sys
from pathlib import Path

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from safetensors.torch import save_file
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

source, recipes = sys.argv[1], json.loads(sys.argv[2])
for target, recipe in recipes.items():
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    groups = {name: preset_name_to_scheme(name, targets) for name, targets in recipe.items()}
    groups = {f"group_{i}": scheme for i, scheme in enumerate(groups.values())}
    ids = torch.arange(2, 130).view(2, -1)
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(source),
        recipe=QuantizationModifier(config_groups=groups),
        dataset=DataLoader([{"input_ids": row} for row in ids]),
        output_dir=target,
    )
    # Saving has packed the model in place. transformers could not load a packed embedding.
    ModelCompressor.from_pretrained_model(model).decompress_model(model)
    weights = {k: v.float() for k, v in model.state_dict().items() if k.endswith(".weight")}
    save_file(weights, Path(f"{target}.safetensors"))
