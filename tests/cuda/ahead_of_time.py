"""Traces steps on torch's meta device, and compiles what they launch for real GPUs.

Run it outside Triton's interpreter, with benchmarks/ and tests/ on PYTHONPATH. It prints JSON.

    ahead_of_time.py all 80 90      every variant of every kernel, for each of these cards
    ahead_of_time.py few 80 90      one variant of every kernel, for the cards in turn
    ahead_of_time.py loops 80 90    the instructions in the 4-bit matmul's loop, for each tiling
"""

import ast
import importlib
import itertools
import json
import os
import pkgutil
import random
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
import triton
from machine_code import Variant, inspect

from random_model import DEEPSEEK, GEMMA4, LFM2, LLAMA_8B, MINIMAX, NEMOTRON, QWEN3_5, random_model
from shardline_proto import shard_pb2 as pb
from shardline_shard.ops.cuda import CudaOps, kernels
from shardline_shard.ops.cuda.kernels.launch import traced
from shardline_shard.ops.cuda.matmuls import candidates
from shardline_shard.ops.cuda.tuner import ROW_LIMITS
from shardline_shard.ops.interface import AttentionParams, Batch, CudaSettings, Heads, KvFormat
from shardline_shard.ops.quantize import quantize_rotated
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.runner import warm_up
from shardline_shard.runner.base import Pass
from shardline_shard.runner.cuda import CudaRunner
from shardline_shard.runner.rows import Rows
from support import cases

META, NUM_SMS = torch.device("meta"), 132
GPT2 = {
    "model_type": "gpt2",
    "vocab_size": 50257,
    "n_embd": 768,
    "n_head": 12,
    "n_layer": 1,
    "n_positions": 1024,
}
LLAMA = LLAMA_8B | {"num_hidden_layers": 1}
WIDE_HEADS = LLAMA | {"head_dim": 256, "num_key_value_heads": 32}
GPT_OSS = MINIMAX | {"model_type": "gpt_oss", "head_dim": 64, "num_hidden_layers": 2}
# Config, bits, group size, KV type, deterministic. The first five launch every kernel of a model.
MODELS = [
    (LLAMA, 4, 128, None, False),
    (MINIMAX | {"num_hidden_layers": 1}, 4, 128, "int4", True),
    (LFM2, None, 0, None, False),
    (QWEN3_5, None, 0, None, False),
    (DEEPSEEK, None, 0, None, False),
    (DEEPSEEK, 4, 128, "int8", True),
    (GEMMA4, None, 0, None, False),
    (GEMMA4, None, 0, "fp8_e4m3fn", True),
    (NEMOTRON, None, 0, None, False),
    (LLAMA, None, 0, None, True),
    (GPT2, 8, 32, None, False),
    (WIDE_HEADS, None, 0, None, False),
    (WIDE_HEADS, None, 0, None, True),
    (GPT_OSS, None, 0, "fp8_e4m3fn", False),
    (LLAMA | {"model_type": "gemma2"}, None, 0, "int8", False),
]
# A head size, and whether it has RoPE or else a relative bias.
ENCODER_HEADS = [(72, True), (32, False), (64, False), (64, True), (256, True)]


def kernel_names():
    """The Triton functions of the package that no other one calls."""
    modules = pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}.")
    values = (v for module in modules for v in vars(importlib.import_module(module.name)).values())
    functions = {value for value in values if isinstance(value, triton.JITFunction)}
    called = set()
    for function in functions:
        for call in (node for node in ast.walk(function.parse()) if isinstance(node, ast.Call)):
            # An argument may be a function too, as in tl.reduce.
            called |= {getattr(n, "id", getattr(n, "attr", "")) for n in (call.func, *call.args)}
    return sorted({function.__name__ for function in functions} - called)


def variants_of(work, *args):
    traced.clear()
    work(*args)
    return dict.fromkeys(map(Variant.of, traced))


def run_steps(model, allocate, steps):
    allocate.MergeFrom(pb.Allocate(adapter_values=1024, max_adapters=4))
    runner = CudaRunner(model, allocate, warm_up.DryRunGroup(model), {})
    for step in steps:
        runner.submit(step)
        rows = Rows.of(step)
        inputs, _ = runner._pass_inputs(step, rows, Pass.WITH_ADAPTERS)
        runner._forward_and_sample(Pass.WITH_ADAPTERS, rows, inputs, pb.Masks, [])


def traffic(rng, steps):
    for _ in range(steps):
        counts = [
            rng.choice([1, 1, 1, rng.randint(2, 9), rng.randint(2, 60)])
            for _ in range(rng.choice([1, 2, 3, 9, 40]))
        ]
        yield pb.Step(
            chunks=[n for slot, c in enumerate(counts) for n in (slot, 7, c, rng.choice([0, 1, c]))]
        )


def of_model(dtype, config, bits, group, kv, deterministic):
    """Gives the variants of the warm-up, and those that only later steps need."""
    ops = partial(CudaOps, settings=CudaSettings(deterministic=deterministic))
    with mock.patch("random_model.CudaOps", ops):
        model = random_model(config, META, dtype, bits, group, kv)
    allocate = warm_up.config(model, 64, 4096)
    warm = variants_of(run_steps, model, allocate, warm_up.steps(allocate))
    allocate.MergeFrom(
        pb.Allocate(blocks=999, max_sequence_tokens=1001, max_top_logprobs=20, vocab_size=1000)
    )
    later = variants_of(run_steps, model, allocate, traffic(random.Random(0), 60))
    return warm, [variant for variant in later if variant not in warm]


def gptq():
    weight = cases.quantized(256, 4096, 4, 128)
    return replace(weight, zeros=weight.zeros % 16, zero_step=1)


def of_matmuls(dtype, weight, row_counts, fp8_activations=False):
    """Gives the variants that the tuner falls back on, and those of its other candidates."""
    ops = CudaOps(META, dtype, CudaSettings(fp8_activations=fp8_activations))
    weight, first, others = ops.matrix([weight])[0].weight, {}, {}
    for rows, deterministic in itertools.product(row_counts, (False, True)):
        x = torch.empty(rows, weight.shape[1], dtype=dtype, device=META)
        for index, matmul in enumerate(
            candidates(weight, rows, dtype, NUM_SMS, deterministic).values()
        ):
            (others if index else first).update(variants_of(matmul, x, weight, None, dtype))
    return first, others


def run_encoder_kernels(dtype, heads, with_rope):
    """What only encoders, vision towers and image tokens launch."""
    ops, empty = CudaOps(META, dtype), partial(torch.empty, device=META)
    qkv, ints = empty(70, heads.qkv_width, dtype=dtype), empty(70, dtype=torch.int32)
    rope, bias = (empty(70, heads.size), None) if with_rope else (None, empty(heads.query, 257))
    ops.full_attention(qkv, heads, 0.1, empty(70, 2, dtype=torch.int32), rope, bias)
    ops.put_rows(empty(70, 576), empty(64, 576), ints, add=with_rope)
    params = AttentionParams(heads, 0.1, window=1024, sees_ahead=True)
    cache = ops.allocate_kv_cache(8, heads, KvFormat(str(dtype).removeprefix("torch.")))
    tables = empty(2, 2, dtype=torch.int32)
    batch = Batch(ints, ints, tables, tables, rope_rows=ints, last_visible=ints)
    ops.attend(ops.store_kv(qkv, params, cache, batch, rope), params, cache, batch)


def trace(dtype, every):
    """Gives the variants that must run on every card, the optional ones, and the late ones."""
    torch.manual_seed(0)  # a matrix's values can decide its format
    required, optional, late = {}, {}, []
    for model in MODELS if every else MODELS[:5]:
        warm, later = of_model(dtype, *model)
        required |= warm
        late += later
    for size, with_rope in ENCODER_HEADS if every else ENCODER_HEADS[:1]:
        required |= variants_of(run_encoder_kernels, dtype, Heads(12, 12, size, 1), with_rope)
    matmuls = [
        (gptq(), ROW_LIMITS),
        (torch.empty(256, 4096), ROW_LIMITS),
        (cases.minifloats(256, 4096, 8, 128), ROW_LIMITS, True),
    ]
    for arguments in matmuls:
        first, others = of_matmuls(dtype, *arguments)
        required |= first
        optional |= others
    ops = CudaOps(META, dtype)
    weight = quantize_rotated(ReferenceOps(), [torch.randn(256, 512)], torch.ones(512))
    x = torch.empty(16, 512, dtype=dtype, device=META)
    required |= variants_of(ops.linear, x, ops.rotated_matrix(weight, None))
    for weight in cases.WEIGHTS.values() if every else ():
        required |= of_matmuls(dtype, weight(), [16])[0]
    return required, [variant for variant in optional if variant not in required], late


def jobs(every, capabilities, variants):
    """Gives pairs of a variant and a card. Each of `variants` lists one in its 16-bit types.

    The types take turns, so that a variant is compiled in both, though for different cards.
    """
    for index, in_each_type in enumerate(variants):
        cards = [c for c in capabilities if c >= in_each_type[0].min_capability]
        for turn, card in enumerate(cards if every else [cards[index % len(cards)]]):
            yield in_each_type[(index + turn) % len(in_each_type)], card


def compile_all(work, **options):
    def compile_one(variant, card):
        entry = {"kernel": variant.kernel.__name__, "variant": str(variant), "card": card}
        try:
            return entry | inspect(variant, card, **options)
        except Exception as error:
            return entry | {"error": repr(error)[-500:]}

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(compile_one, *zip(*work, strict=True)))


def kernels_report(every, capabilities):
    traces = [trace(dtype, every) for dtype in (torch.bfloat16, torch.float16)]
    optional = {variant for _, others, _ in traces for variant in others}
    by_shape = defaultdict(list)
    for variant in (v for first, others, _ in traces for v in (*first, *others)):
        by_shape[repr(variant).replace("bf16", "fp16")].append(variant)
    variants = list(by_shape.values())
    if not every:  # of each kernel, the required variant with the tallest tile
        variants = [alike for alike in variants if alike[0] not in optional]
        variants.sort(key=lambda alike: alike[0].constants.get("BLOCK_M", 0))
        variants = list({alike[0].kernel: alike for alike in variants}.values())
    work = list(jobs(every, capabilities, variants))
    compiled = [
        entry | {"optional": variant in optional}
        for (variant, _), entry in zip(work, compile_all(work), strict=True)
    ]
    late = [str(variant) for *_, variants in traces for variant in variants]
    return {"kernels": kernel_names(), "late": late, "compiled": compiled}


def loops_report(capabilities):
    """For a few rows, where the loop's length decides whether it keeps up with the memory."""
    first, others = of_matmuls(torch.bfloat16, gptq(), ROW_LIMITS[:1])
    tilings = {(v.options, v.constants.get("BLOCK_N")): v for v in [*first, *others]}
    matmuls = [variant for variant in tilings.values() if variant.constants.get("BITS") == 4]
    return {"compiled": compile_all(itertools.product(matmuls, capabilities), count_loop=True)}


def parse_one_at_a_time():
    """Python 3.11 raises SystemError if two threads build syntax trees at once, as Triton's do."""
    lock, parse = threading.RLock(), ast.parse

    def locked(*args, **options):
        with lock:
            return parse(*args, **options)

    ast.parse = locked


if __name__ == "__main__":
    parse_one_at_a_time()
    amount, cards = sys.argv[1], [int(card) for card in sys.argv[2:]]
    report = loops_report(cards) if amount == "loops" else kernels_report(amount == "all", cards)
    print(json.dumps(report | {"triton": triton.__version__}))
