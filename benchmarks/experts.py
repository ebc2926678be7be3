"""Compares a random MoE model with a dense one that has as many active weights, at 4 bits."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import torch
import transformers

from serving import race, serving
from shardline import _hub
from shardline._cli.flags import DEFAULT_MODEL

# 300M active weights: Qwen3-30B-A3B's proportions, with 8 of 32 experts.
SIZES = {
    "vocab_size": 49152, "hidden_size": 1024, "num_hidden_layers": 20, "head_dim": 64,
    "num_attention_heads": 16, "num_key_value_heads": 4, "tie_word_embeddings": True,
    "intermediate_size": 8 * 416,
}  # fmt: skip
EXPERTS = {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 416}


def main() -> None:
    original = _hub.resolve(DEFAULT_MODEL, None, weights=False)
    configs = {
        "dense": transformers.Qwen3Config(**SIZES),
        "experts": transformers.Qwen3MoeConfig(**SIZES, **EXPERTS),
    }
    with contextlib.ExitStack() as stack:
        urls = {}
        for name, config in configs.items():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            print(f"{name}: {model.num_parameters() / 1e6:.0f}M weights")
            model.save_pretrained(folder)
            shutil.copy(original / "tokenizer.json", folder)
            urls[name] = stack.enter_context(serving(model_id=folder, quantize="int4"))
        race("single", original, urls)


if __name__ == "__main__":
    main()
