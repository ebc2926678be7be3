"""Microseconds that the `cuda` back end takes to sample a batch, for Llama 3's vocabulary.

Under TRITON_INTERPRET=1 it runs a toy shape on the CPU, which only tests the script.
"""

import functools
import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardline_proto import shard_pb2 as pb
from shardline_shard.ops.cuda.kernels import sample
from shardline_shard.ops.cuda.sampler_state import SamplerState
from shardline_shard.runner.cuda_slots import DeviceSlots

REAL = os.environ.get("TRITON_INTERPRET") != "1"
DEVICE = torch.device("cuda:0" if REAL else "cpu")
VOCAB, BATCHES = (128256, (1, 32, 256)) if REAL else (100, (1,))
CALLS_PER_GRAPH = 10  # spreads the cost of starting a replay
DEFAULTS: dict[str, Any] = {"temperature": 0.8, "top_p": 1, "typical_p": 1, "repetition_penalty": 1}
SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": {},
    "top-p": {"top_p": 0.9},
    "top-k + top-p": {"top_k": 50, "top_p": 0.9},
    "5 logprobs": {"temperature": 0, "top_logprobs": 5},
}


def random_logits(shape: str, rows: int) -> Tensor:
    """Flat logits are like those of random weights. Peaked ones follow Zipf's law."""
    if shape == "flat":
        return torch.randn(rows, VOCAB, device=DEVICE)
    ranks = torch.rand(rows, VOCAB, device=DEVICE).argsort(1) + 1
    return -1.5 * ranks.log()


def sequence(slot: int, settings: dict[str, Any]) -> pb.NewSequence:
    sampling = pb.Sampling(seed=slot, **DEFAULTS | settings)
    return pb.NewSequence(slot=slot, tokens=[0], prompt_length=1, sampling=sampling)


def batch(rows: int, settings: dict[str, Any]) -> tuple[SamplerState, Tensor, Tensor, Tensor]:
    """The arguments of `sample.sample` that follow the logits."""
    table = DeviceSlots(rows, 16, VOCAB, VOCAB, 0, DEVICE)
    for slot in range(rows):
        table.admit(sequence(slot, settings))
    slots = torch.arange(rows, dtype=torch.int32, device=DEVICE)
    out = slots.new_zeros(rows, 2 + 2 * settings.get("top_logprobs", 0))
    return table.sampler, slots, torch.zeros_like(slots), out


def microseconds(call: Callable[[], object]) -> float:
    """The median time of a call inside a CUDA graph."""
    start = time.perf_counter()
    call()
    if not REAL:
        return 1e6 * (time.perf_counter() - start)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(CALLS_PER_GRAPH):
            call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = sorted(events[i].elapsed_time(events[i + 1]) for i in range(len(events) - 1))
    return float(1e3 * times[len(times) // 2] / CALLS_PER_GRAPH)


def main() -> None:
    torch.manual_seed(0)
    print(f"microseconds to sample from {VOCAB:,} float32 logits a row")
    print(f"{'logits':8}{'rows':>5}" + "".join(f"{name:>15}" for name in SETTINGS))
    for shape in ("flat", "peaked"):
        for rows in BATCHES:
            logits = random_logits(shape, rows)
            times = [
                microseconds(functools.partial(sample.sample, logits, *batch(rows, settings)))
                for settings in SETTINGS.values()
            ]
            print(f"{shape:8}{rows:5}" + "".join(f"{us:15.1f}" for us in times), flush=True)


if __name__ == "__main__":
    main()
