"""Odd shapes and settings, for every back end's kernels."""

import torch

from shardline_shard.ops.interface import Heads
from shardline_shard.weights.types import QuantizedWeight


def quantized(outputs, inputs, bits, group, shuffled=False):
    groups = torch.arange(inputs) // group
    count = int(groups[-1]) + 1
    return QuantizedWeight(
        codes=torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8),
        scales=(torch.randn(outputs, count) / 2**bits).half().float(),
        zeros=torch.randint(256, (outputs, count), dtype=torch.uint8),
        groups=torch.randint(count, (inputs,)) if shuffled else groups,
        bits=bits,
        zero_step=1 / 16 if bits == 4 else 1,
    )


WEIGHTS = {
    "float32": lambda: torch.randn(70, 45),
    "float16": lambda: (torch.randn(131, 96) * torch.logspace(-7, 1, 96)).half(),
    "bfloat16": lambda: torch.randn(33, 200).bfloat16(),
    "4 bits": lambda: quantized(70, 96, 4, 32),
    "4 bits, deep": lambda: quantized(40, 2560, 4, 128),
    "4 bits, groups of 16": lambda: quantized(33, 80, 4, 16),
    "4 bits, groups of 24": lambda: quantized(17, 100, 4, 24),
    "4 bits, act-order": lambda: quantized(50, 300, 4, 64, shuffled=True),
    "8 bits": lambda: quantized(130, 1216, 8, 64),
    "8 bits, groups of 48": lambda: quantized(5, 144, 8, 48),
    "8 bits, one group": lambda: quantized(20, 77, 8, 77),
}


FILTERS = [
    {},
    {"temperature": 0.6},
    {"top_k": 5},
    {"top_p": 0.7},
    {"min_p": 0.2},
    {"typical_p": 0.5},
    {"repetition_penalty": 1.8},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "min_p": 0.1, "typical_p": 0.8},
    {"top_p": 0.8, "min_p": 0.3},
]


HEADS = [
    Heads(6, 2, 64, 3),
    Heads(2, 2, 20, 1),
    Heads(7, 1, 80, 7),
    Heads(4, 3, 16, 2, skipped=1),
    Heads(50, 1, 8, 50),
]
