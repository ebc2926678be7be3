"""Awkward shapes and settings that the kernel tests of every back end share."""

import os
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from shardline_proto import shard_pb2 as pb
from shardline_shard.ops.interface import AttentionParams, Heads, Router, Routing
from shardline_shard.weights.gguf.blocks import BLOCK_TYPES
from shardline_shard.weights.types import QuantizedWeight

# Without a GPU, Triton's interpreter runs the CUDA kernels. These mark a parameter and a test that
# are slow there, so that they then run only with --full.
_COMPILED = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
LONG = [] if _COMPILED else pytest.mark.full
long = LONG or (lambda test: test)


def quantized(outputs, inputs, bits, group, shuffled=False):
    """A random integer weight. `shuffled` assigns inputs to groups at random, as act-order does."""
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


def with_offsets(weight):
    """Replaces the zero points by float offsets."""
    return replace(weight, zeros=(torch.randn(weight.zeros.shape) / 2).half().float())


def minifloats(outputs, inputs, bits, group, skipped=0):
    """A random MXFP4 or FP8 weight, of a shard that starts `skipped` inputs into a group."""
    weight = quantized(outputs, inputs + skipped, bits, group)
    codes = weight.codes[:, skipped:]
    codes[codes & 127 == 127] = 0  # These codes are NaN in FP8.
    scales = (weight.scales * 4).abs().log2().round().exp2() if bits == 4 else weight.scales * 2
    return QuantizedWeight.of_floats(codes, scales, weight.groups[skipped:], bits)


def nvfp4(outputs, inputs, skipped=0):
    """Its last outputs have another tensor scale, as in a fused matrix."""
    weight, outer = minifloats(outputs, inputs, 4, 16, skipped), torch.full((outputs, 1), 3.3e-4)
    outer[-5:] = 7.1e-4
    fp8 = torch.randint(127, weight.scales.shape, dtype=torch.uint8).view(torch.float8_e4m3fn)
    return replace(weight, scales=fp8.float() * outer, tensor_scales=outer)


def iq4(outputs, inputs, skipped=0):
    weight = minifloats(outputs, inputs, 4, 32, skipped)
    scales = (torch.randn(weight.scales.shape) / 256).half().float()
    return replace(weight, scales=scales, floats=False, nonlinear=True)


def gguf_blocks(name, outputs, inputs, sizes=(1e-2, 1e2)):
    """Random bytes [outputs, n] of a GGUF type, whose blocks' largest weights have such sizes."""
    kind = gguf.GGMLQuantizationType[name]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    count = outputs * inputs // values
    blocks = np.random.default_rng(0).integers(256, size=(40 * count, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        abs_max = np.abs(gguf.dequantize(blocks, kind)).max(1)
    return blocks[(abs_max > sizes[0]) & (abs_max < sizes[1])][:count].reshape(outputs, -1)


def from_gguf(name, outputs, columns):
    data = gguf_blocks(name, outputs, columns.stop + -columns.stop % 256, (1e-2, 1))
    return BLOCK_TYPES[gguf.GGMLQuantizationType[name]].weight(torch.from_numpy(data), columns)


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
    "4 bits, offsets": lambda: with_offsets(quantized(35, 96, 4, 16)),
    "8 bits, offsets": lambda: with_offsets(quantized(35, 128, 8, 32)),
    "4 bits, groups of 64": lambda: quantized(35, 192, 4, 64),
    "Q5_1": lambda: from_gguf("Q5_1", 35, range(96)),
    "Q2_K": lambda: from_gguf("Q2_K", 19, range(256)),
    "Q3_K, cut": lambda: from_gguf("Q3_K", 19, range(200, 300)),
    "Q4_K": lambda: from_gguf("Q4_K", 40, range(1280)),
    "Q5_K, cut": lambda: from_gguf("Q5_K", 33, range(100, 600)),
    "Q6_K, cut": lambda: from_gguf("Q6_K", 35, range(40, 720)),
    "fp4": lambda: minifloats(40, 160, 4, 32),
    "fp4, cut groups": lambda: minifloats(21, 70, 4, 32, skipped=20),
    "nvfp4": lambda: nvfp4(40, 1296),
    "nvfp4, cut groups": lambda: nvfp4(21, 70, skipped=5),
    "iq4": lambda: iq4(35, 736),
    "iq4, cut groups": lambda: iq4(21, 70, skipped=20),
    "fp8, cut groups": lambda: minifloats(75, 200, 8, 64, skipped=40),
}

MOE_CASES = {
    "float": (
        Routing(5, 2, renormalize=False),
        "silu",
        lambda *shape: torch.randn(shape).half() / 8,
    ),
    "grouped": (
        Routing(15, 4, sigmoid=True, groups=5, top_groups=2),
        "relu2",
        lambda *shape: torch.randn(shape).half() / 8,
    ),
    "act-order": (Routing(3, 3, sigmoid=True), "silu", lambda *s: quantized(*s, 4, 32, True)),
    "fp4": (Routing(19, 4), "clamped_silu", lambda *shape: minifloats(*shape, 4, 32)),
    "nvfp4": (Routing(3, 2), "silu", nvfp4),
    "iq4": (Routing(3, 2), "silu", iq4),
    "fp8": (Routing(4, 1, sigmoid=True), "gelu", lambda *shape: minifloats(*shape, 8, 32, 8)),
}


def moe(ops, name):
    """Gives the forward operation of a random MoE layer with a hidden size of 96."""
    torch.manual_seed(0)
    routing, activation, weight = MOE_CASES[name]
    gated = activation != "relu2"
    experts = [
        (
            ops.matrix([weight(80, 96) for _ in range(1 + gated)], torch.randn(80 * (1 + gated))),
            ops.matrix([weight(96, 80)], torch.randn(96)),
        )
        for _ in range(routing.experts)
    ]
    tensors = [torch.randn(routing.experts, 96) / 8, torch.randn(routing.experts)]
    tensors += [torch.rand(routing.experts) for _ in range(routing.sigmoid + (routing.groups > 1))]
    router = Router(routing, *(x.to(ops.device) for x in tensors))
    run = ops.moe(router, experts, activation, gated)
    return lambda x: run(x, x)


def attention_variants(heads, device="cpu"):
    def by_head(*shape):
        return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(device)

    plain = AttentionParams(heads, heads.size**-0.5)
    return {
        "plain": plain,
        "window, sinks": replace(plain, window=21, sinks=4 * by_head(heads.query)),
        "window of 1": replace(plain, window=1),
        "cap, slopes": replace(plain, cap=1.5, slopes=by_head(heads.query) / 4),
        "boost": replace(plain, boost=0.5, boost_period=20),
        "scales": replace(plain, kv_scales=by_head(2, heads.kv) / 50 + 0.01),
    }


# Pairs of a KV cache type and a key of attention_variants().
ATTENTIONS = [
    ("float16", "window, sinks"),
    ("float16", "window of 1"),
    ("float16", "cap, slopes"),
    ("fp8_e4m3fn", "scales"),
    ("fp8_e5m2", "boost"),
    ("int8", "cap, slopes"),
    ("int4", "window, sinks"),
]


# Sampling parameters.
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


LATENT = Heads(5, 1, 80, 5, latent=64)
HEADS = [
    Heads(6, 2, 64, 3),
    Heads(2, 2, 20, 1),
    Heads(7, 1, 80, 7),
    Heads(4, 3, 16, 2, skipped=1),
    Heads(50, 1, 8, 50),
    LATENT,
]


TGI_SAMPLING = [
    {"relative_frequency": True, "frequency_penalty": 2, "processed_logprobs": True} | more
    for more in ({"temperature": 0}, {"temperature": 0.7, "top_k": 9, "top_p": 0.95})
]


def random_masks(slots, vocab):
    """Gives sparse and dense grammar masks for all slots but 0, and the allowed [slots, ids]."""
    rng, padded = np.random.default_rng(0), -(-vocab // 32) * 32
    allowed = rng.random((slots, padded)) < np.geomspace(0.99, 0.01, slots)[:, None]
    allowed[0] = True
    bits = np.packbits(allowed[:0:-1], axis=1, bitorder="little").tobytes()
    return pb.Masks(slots=range(slots - 1, 0, -1), bits=bits), allowed
