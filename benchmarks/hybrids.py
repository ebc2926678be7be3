"""Writes two random models of about 0.8B weights, in the shapes of Qwen3.5 and of Gemma 4.

Usage: python benchmarks/hybrids.py FOLDER. docs/performance.md says how to race them.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

from shardline import _hub
from shardline._cli.flags import DEFAULT_MODEL

CONFIGS = {
    # That of Qwen3.5-0.8B.
    "qwen3.5": transformers.Qwen3_5TextConfig(
        hidden_size=1024, intermediate_size=3584, num_hidden_layers=24, num_attention_heads=8,
        num_key_value_heads=2, linear_num_key_heads=16, linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
    # That of E2B, but narrower and shallower. The per-layer embeddings are only looked up, and are
    # not counted.
    "gemma4": transformers.Gemma4TextConfig(
        hidden_size=1024, intermediate_size=4096, num_hidden_layers=20, num_attention_heads=8,
        num_key_value_heads=1, num_kv_shared_layers=10, use_double_wide_mlp=True,
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 4,
        final_logit_softcapping=30.0, max_position_embeddings=32768,
    ),
}  # fmt: skip


def write(folder: Path, config: transformers.PreTrainedConfig) -> None:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    # The default model's tokenizer, with made-up words up to the size of the vocabulary.
    source = _hub.resolve(DEFAULT_MODEL, None, weights=False) / "tokenizer.json"
    tokenizer = json.loads(source.read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab |= {f"Ġword{id}": id for id in range(len(vocab), config.vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


if __name__ == "__main__":
    for name, config in CONFIGS.items():
        write(Path(sys.argv[1], name), config)
