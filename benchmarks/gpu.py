"""The `cuda` back end on random weights of Llama-3.1-8B's shape; `make gpu-check` runs it.

Under TRITON_INTERPRET=1 it runs a toy shape on the CPU, which only tests the script.
"""

import functools
import gc
import os
import time
from collections.abc import Callable, Iterator
from operator import attrgetter

import torch
import transformers

from random_model import LLAMA_8B, random_model
from shardline_proto import shard_pb2 as pb
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.models.loaded import Model
from shardline_shard.ops.cuda.kernels import attention, sample
from shardline_shard.ops.interface import BLOCK_SIZE, Batch
from shardline_shard.ops.sampling import GREEDY
from shardline_shard.runner.cuda import CudaRunner
from shardline_shard.runner.self_check import self_check

REAL = os.environ.get("TRITON_INTERPRET") != "1"
DEVICE = torch.device("cuda:0" if REAL else "cpu")
DTYPE = torch.bfloat16 if REAL else torch.float16
TOY = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
CONFIG = LLAMA_8B if REAL else LLAMA_8B | TOY
BATCHES, CONTEXT, STEPS, PROMPT = ((1, 32, 256), 256, 64, 4096) if REAL else ((1, 2, 3), 4, 3, 8)
BLOCKS = -(-(CONTEXT + STEPS + 1) // BLOCK_SIZE)


def now() -> float:
    if REAL:
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(call: Callable[[], object]) -> float:
    """Of the device alone: the call is replayed as a graph."""
    call()
    if REAL:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            call()
        call = graph.replay
    times = []
    for _ in range(5 if REAL else 1):
        start = now()
        call()
        times.append(now() - start)
    return sorted(times)[len(times) // 2]


def limits() -> tuple[float, float]:
    """Bytes and floating-point operations per second."""
    size = 8192 if REAL else 32
    a, b = torch.randn(2, 16 * size, size, dtype=DTYPE, device=DEVICE)
    copying = seconds(lambda: a.copy_(b))
    multiplying = seconds(lambda: [a[:size] @ b[:size] for _ in range(4)])
    return 2 * a.nbytes / copying, 4 * 2 * size**3 / multiplying


def kernels(
    model: Model, runner: CudaRunner
) -> Iterator[tuple[str, Callable[[int], object], int, int]]:
    """A name, a call for layer i, and that call's bytes and operations. Going through the layers
    keeps the second-level cache from helping."""
    decoder, heads = model.decoder, model.layout.heads[0]
    spec, ops = decoder.spec, decoder.ops

    def random(rows: int, width: int) -> torch.Tensor:
        return torch.randn(rows, width, dtype=DTYPE, device=DEVICE)

    def attend(qkv: torch.Tensor, batch: Batch, layer: int) -> torch.Tensor:
        arguments = decoder.blocks[layer].mixer.params, runner.caches.by_layer[layer].kv, batch
        return ops.attend(ops.store_kv(qkv, *arguments), *arguments)

    for rows in (*BATCHES[:2], PROMPT):
        for name in ("mixer.qkv", "mixer.out", "feed_forward.up", "feed_forward.down"):
            weight = attrgetter(name)(decoder.blocks[0]).weight[0].weight
            outputs, inputs = weight.shape
            stored = [weight] if isinstance(weight, torch.Tensor) else [weight.words, weight.scales]
            x = random(rows, inputs)
            yield (
                f"{name}, {rows} rows",
                lambda i, x=x, name=name: ops.linear(x, attrgetter(name)(decoder.blocks[i]).weight),
                sum(t.nbytes for t in stored) + 2 * rows * (inputs + outputs),
                2 * rows * inputs * outputs,
            )
    if model.quantization:
        return
    width, tile_size = (heads.query + 2 * heads.kv) * heads.size, attention.tile_tokens(heads)
    for sequences, tokens in [*((batch, 1) for batch in BATCHES), (PROMPT // CONTEXT, CONTEXT)]:
        rows = torch.arange(sequences * tokens, dtype=torch.int32, device=DEVICE)
        starts = rows[:: min(tile_size, tokens)]
        tiles = (
            torch.stack([starts, starts * 0 + min(tile_size, tokens)], 1) if tokens > 1 else None
        )
        batch = Batch(
            CONTEXT - tokens + rows % tokens, rows // tokens, runner.slots.block_tables, tiles
        ).of_group(0)
        qkv = random(len(rows), width)
        yield (
            f"attention, {sequences} x {tokens} tokens",
            functools.partial(attend, qkv, batch),
            sequences * CONTEXT * 4 * heads.kv * heads.size + 2 * qkv.nbytes,
            len(rows) * (2 * CONTEXT - tokens) * 2 * heads.query * heads.size,
        )
    x, wide = random(PROMPT, spec.hidden_size), random(PROMPT, 2 * CONFIG["intermediate_size"])
    residual = x.float()
    yield (
        f"norm, {PROMPT} rows",
        lambda i: ops.add_norm(residual, x, decoder.final_norm),
        6 * x.nbytes,
        0,
    )
    yield (
        f"activation, {PROMPT} rows",
        lambda i: ops.activate(wide, "silu", True),
        wide.nbytes * 3 // 2,
        0,
    )
    logits = random(BATCHES[1], spec.vocab_size)
    slots = torch.arange(len(logits), dtype=torch.int32, device=DEVICE)
    arguments = (
        logits,
        runner.slots.sampler,
        slots,
        slots * 0 + CONTEXT,
        slots.new_zeros(len(slots), 2),
    )
    yield f"sampling, {len(slots)} rows", lambda i: sample.sample(*arguments), logits.nbytes, 0


def prefilled(model: Model) -> CudaRunner:
    allocate = pb.Allocate(
        blocks=BATCHES[-1] * BLOCKS,
        slots=BATCHES[-1],
        max_sequence_tokens=BLOCKS * BLOCK_SIZE,
        vocab_size=model.decoder.spec.vocab_size,
    )
    runner = CudaRunner(model, allocate, TensorParallelGroup())
    for slot in range(allocate.slots):
        tokens = torch.randint(allocate.vocab_size, (CONTEXT,)).tolist()
        step = pb.Step(
            new_sequences=[
                pb.NewSequence(slot=slot, tokens=tokens, prompt_length=CONTEXT, sampling=GREEDY)
            ],
            block_updates=[n for i in range(BLOCKS) for n in (slot, 0, i, slot * BLOCKS + i)],
            chunks=[slot, 0, CONTEXT, 1],
        )
        runner.step(step)
    return runner


def our_speed(runner: CudaRunner, batch: int) -> float:
    """With two steps in flight, as the router keeps them."""
    start, pending = now(), pb.StepResult
    for position in range(CONTEXT, CONTEXT + STEPS):
        chunks = [n for slot in range(batch) for n in (slot, position, 1, 1)]
        earlier, pending = pending, runner.submit(pb.Step(chunks=chunks))
        earlier()
    if -1 in pending().tokens:
        raise ArithmeticError("the logits are not finite")
    return batch * STEPS / (now() - start)


def their_speeds() -> list[float]:
    with DEVICE:
        config = transformers.AutoConfig.for_model(**CONFIG)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()
    speeds = []
    for batch in BATCHES:
        out = model(
            torch.randint(config.vocab_size, (batch, CONTEXT), device=DEVICE), logits_to_keep=1
        )
        times = []
        for _ in range(STEPS // 2 + 1):
            out = model(out.logits.argmax(-1), past_key_values=out.past_key_values)
            times.append(now())
        speeds.append(batch * (len(times) - 1) / (times[-1] - times[0]))
    return speeds


def through_layers(call: Callable[[int], object], layers: int) -> None:
    for layer in range(layers):
        call(layer)


def measure(bits: int | None, bandwidth: float, flops: float) -> list[float]:
    model = random_model(CONFIG, DEVICE, DTYPE, bits)
    self_check(model, strict=True)
    runner, layers = prefilled(model), len(model.decoder.blocks)
    speeds = [our_speed(runner, batch) for batch in BATCHES]
    print(f"\n{model.quantization or DTYPE}")
    for name, call, moved, operations in kernels(model, runner):
        each = seconds(functools.partial(through_layers, call, layers)) / layers
        least, bound = max((moved / bandwidth, "memory"), (operations / flops, "compute"))
        print(f"  {name:32} {each * 1e6:9.1f} us {least / each:5.0%} of the {bound} limit")
    return speeds


@torch.no_grad()
def main() -> None:
    bandwidth, flops = limits()
    name = torch.cuda.get_device_name() if REAL else "interpreter"
    print(f"{name}: {bandwidth / 1e9:.0f} GB/s copying, {flops / 1e12:.0f} Tflop/s multiplying")
    rows = {}
    for label, run in {
        "shardline, 16 bits": lambda: measure(None, bandwidth, flops),
        "shardline, 4 bits": lambda: measure(4, bandwidth, flops),
        "transformers, 16 bits": their_speeds,
    }.items():
        rows[label] = run()
        gc.collect()
        torch.cuda.empty_cache()
    print(
        f"\ntokens/s after {CONTEXT} of context" + "".join(f"{f'batch {b}':>12}" for b in BATCHES)
    )
    for label, speeds in rows.items():
        print(f"  {label:27}" + "".join(f"{speed:12.0f}" for speed in speeds))


if __name__ == "__main__":
    main()
