"""Writes a Llama checkpoint of any shape with random weights, in 16 bits or as 4-bit GPTQ.

Every layer gets the same values. That saves generating them, and changes no speed, as each layer
is loaded into memory of its own.
"""

import itertools
import json
import os
import re
import string
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import tokenizers
import torch
from torch import Tensor

from shardline_shard.weights.bits import pack

GROUP = 128
_TYPE_NAMES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.int32: "I32"}


def matrices(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each matrix of a layer."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    return {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }


def weight_bytes(config: dict[str, Any], bits: int) -> int:
    values = config["num_hidden_layers"] * sum(n * k for n, k in matrices(config).values())
    bits_per_value = bits if bits == 16 else bits + 32 / GROUP
    return int(values * bits_per_value / 8) + 4 * config["vocab_size"] * config["hidden_size"]


def write(
    folder: Path, config: dict[str, Any], bits: int, dtype: torch.dtype, device: torch.device
) -> None:
    """`bits` is 16 or 4. The embedding and the head are `dtype` either way."""
    hidden, vocab = config["hidden_size"], config["vocab_size"]

    def normal(outputs: int, inputs: int, deviation: float) -> Tensor:
        return (torch.randn(outputs, inputs, dtype=dtype, device=device) * deviation).cpu()

    ones = torch.ones(hidden, dtype=dtype)
    layer = {"input_layernorm.weight": ones, "post_attention_layernorm.weight": ones}
    for name, (outputs, inputs) in matrices(config).items():
        if bits == 16:
            layer[f"{name}.weight"] = normal(outputs, inputs, inputs**-0.5)
        else:
            layer |= {f"{name}.{key}": x for key, x in _gptq(outputs, inputs, device).items()}
    parts = [
        {"model.embed_tokens.weight": normal(vocab, hidden, 1), "model.norm.weight": ones},
        {"lm_head.weight": normal(vocab, hidden, hidden**-0.5)},
        *(
            {f"model.layers.{index}.{name}": x for name, x in layer.items()}
            for index in range(config["num_hidden_layers"])
        ),
    ]
    files = {f"model-{index:05}.safetensors": part for index, part in enumerate(parts)}
    folder.mkdir(parents=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(_save, (folder / name for name in files), parts))
    weight_map = {name: file for file, part in files.items() for name in part}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))

    config = config | {"dtype": str(dtype).removeprefix("torch."), "eos_token_id": 0}
    if bits == 4:
        settings = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True}
        config["quantization_config"] = settings | {"desc_act": False}
    (folder / "config.json").write_text(json.dumps(config))
    _tokenizer(vocab).save(str(folder / "tokenizer.json"))


def _gptq(outputs: int, inputs: int, device: torch.device) -> dict[str, Tensor]:
    """Codes from 1 to 15 around a zero point of 8, as a mean other than 0 grows with each layer."""
    codes = torch.randint(1, 16, (outputs, inputs), dtype=torch.uint8, device=device)
    groups = -(-inputs // GROUP)
    return {
        "qweight": pack(codes, 4).T.contiguous().cpu(),
        "qzeros": torch.full((groups, outputs // 8), 0x77777777, dtype=torch.int32),  # less one
        "scales": ((0.5 + torch.rand(groups, outputs)) * inputs**-0.5 / 4.5).half(),
        "g_idx": torch.arange(inputs, dtype=torch.int32) // GROUP,
    }


def _save(path: Path, tensors: dict[str, Tensor]) -> None:
    """Writes a safetensors file with no copy and without the GIL, so that threads can overlap."""
    ends = itertools.accumulate(x.nbytes for x in tensors.values())
    entries = {
        name: {"dtype": _TYPE_NAMES[x.dtype], "shape": x.shape, "data_offsets": [n - x.nbytes, n]}
        for (name, x), n in zip(tensors.items(), ends, strict=True)
    }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for x in tensors.values():
            file.write(x.view(torch.uint8).numpy().data)


def _tokenizer(size: int) -> tokenizers.Tokenizer:
    """Has the 256 bytes, the words of the benchmark's prompts, and then made-up words."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    english = re.findall("[A-Za-z]+", " ".join(topics.values()))
    made_up = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
    words = (f"Ġ{word}" for word in itertools.chain(english, made_up))  # Ġ is the space
    names = dict.fromkeys(itertools.chain(sorted(byte_level.alphabet()), words))
    vocab = dict(zip(names, range(size), strict=False))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], ignore_merges=True))
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer
