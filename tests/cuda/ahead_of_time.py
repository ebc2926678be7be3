"""Traces steps on torch's meta device, and compiles what they launch for real GPUs.

Run it outside Triton's interpreter: ahead_of_time.py all|few sm_80:float16 sm_90:bfloat16 ...
"""

import json
import random
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from random_model import LFM2, LLAMA_8B, MINIMAX, random_model
from shardline_proto import shard_pb2 as pb
from shardline_shard.ops.cuda.kernels.launch import traced
from shardline_shard.runner import warm_up
from shardline_shard.runner.base import Pass
from shardline_shard.runner.cuda import CudaRunner
from shardline_shard.runner.rows import Rows

TYPES = {
    torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16",
    torch.int32: "i32", torch.int8: "i8", torch.uint8: "u8", torch.int64: "i64",
}  # fmt: skip
GPT2 = {
    "model_type": "gpt2",
    "vocab_size": 50257,
    "n_embd": 768,
    "n_head": 12,
    "n_layer": 1,
    "n_positions": 1024,
}
WIDE_HEADS = LLAMA_8B | {"num_hidden_layers": 1, "head_dim": 256, "num_key_value_heads": 32}
GPT_OSS = MINIMAX | {"model_type": "gpt_oss", "head_dim": 64, "num_hidden_layers": 2}
GEMMA = LLAMA_8B | {"model_type": "gemma2", "num_hidden_layers": 1}
# Config, bits, group size, KV type.
MODELS = [
    (LLAMA_8B | {"num_hidden_layers": 1}, 4, 128, None),
    (MINIMAX | {"num_hidden_layers": 1}, 4, 128, "int4"),
    (LFM2, None, 0, None),
    (GPT2, 8, 32, None),
    (WIDE_HEADS, None, 0, None),
    (GPT_OSS, None, 0, "fp8_e4m3fn"),
    (GEMMA, None, 0, "int8"),
]


def specialization(launch):
    """All that Triton compiles a kernel for: types, constants, and what is aligned or is 1."""
    values = dict(zip(launch.kernel.arg_names, launch.args, strict=False)) | launch.options
    found = []
    for parameter in launch.kernel.params:
        value = values.pop(parameter.name)
        special = type(value) is int and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (special and value == 1):
            found.append((parameter.name, "constexpr", value))
        elif isinstance(value, torch.Tensor):
            aligned = value.storage_offset() * value.element_size() % 16 == 0
            found.append((parameter.name, f"*{TYPES[value.dtype]}", aligned))
        else:
            found.append(
                (
                    parameter.name,
                    "i32" if type(value) is int else "fp32",
                    special and value % 16 == 0,
                )
            )
    return launch.kernel, tuple(found), tuple(values.items())


def launched(model, allocate, steps):
    traced.clear()
    allocate.MergeFrom(pb.Allocate(adapter_values=1024, max_adapters=4))
    runner = CudaRunner(model, allocate, warm_up.DryRunGroup(model), {})
    for size in runner.buckets:
        runner.decode_eagerly(size)
    for step in steps:
        runner.submit(step)
        rows = Rows.of(step)
        inputs, _ = runner._pass_inputs(step, rows, Pass.WITH_ADAPTERS)
        runner._forward_and_sample(Pass.WITH_ADAPTERS, rows, inputs, pb.Masks, [])
    return dict.fromkeys(map(specialization, traced))


def traffic(rng):
    for _ in range(60):
        counts = [
            rng.choice([1, 1, 1, rng.randint(2, 9), rng.randint(2, 60)])
            for _ in range(rng.choice([1, 2, 3, 9, 40]))
        ]
        yield pb.Step(
            chunks=[n for slot, c in enumerate(counts) for n in (slot, 7, c, rng.choice([0, 1, c]))]
        )


def constants(key):
    return {name: value for name, kind, value in key[1] if kind == "constexpr"}


def multiplies(key):
    """Whether it has a matmul, which belongs on the tensor cores."""
    values = constants(key)
    # A constant `low_rank` is None, for a control vector. The embedding's LoRA is a look-up.
    skips_it = "low_rank" in values or values.get("LOOK_UP")
    with_matmul = "_attend", "_matmul", "_grouped_matmul", "_shrink", "_expand"
    return key[0].__name__ in with_matmul and not skips_it


def compiled(kernel, parameters, options, capability):
    source = ASTSource(
        kernel,
        signature={name: kind for name, kind, _ in parameters},
        constexprs={name: value for name, kind, value in parameters if kind == "constexpr"},
        attrs={
            (index,): [["tt.divisibility", 16]]
            for index, (_, kind, aligned) in enumerate(parameters)
            if kind != "constexpr" and aligned
        },
    )
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=dict(options))


def main(every, targets):
    report = {"late": [], "kernels": []}
    for target in targets:
        card, dtype = target.split(":")
        done = set()
        for config, bits, group, kv in MODELS if every else MODELS[:3]:
            model = random_model(
                config, torch.device("meta"), getattr(torch, dtype), bits, group, kv
            )
            allocate = warm_up.config(model, 64, 4096)
            warm = launched(model, allocate, warm_up.steps(allocate))
            allocate.MergeFrom(
                pb.Allocate(
                    blocks=999, max_sequence_tokens=1001, max_top_logprobs=20, vocab_size=1000
                )
            )
            report["late"] += [
                str(key)
                for key in launched(model, allocate, traffic(random.Random(0)))
                if key not in warm
            ]
            # Unless all are asked for: of each kernel, the variant with the tallest tile.
            tallest = sorted(
                warm, key=lambda key: (multiplies(key), constants(key).get("BLOCK_M", 0))
            )
            few = {key[0]: key for key in tallest if key[0] not in done}
            done.update(few)
            for key in warm if every else few.values():
                binary = compiled(*key, int(card.removeprefix("sm_")))
                entry = {
                    "name": key[0].__name__,
                    "target": target,
                    "multiplies": multiplies(key),
                    "shared": binary.metadata.shared,
                }
                report["kernels"].append(
                    entry
                    | {"tensor_cores": "mma." in binary.asm["ptx"] or "wgmma" in binary.asm["ptx"]}
                )
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1] == "all", sys.argv[2:])
