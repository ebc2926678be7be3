"""Measures ten times the usual sizes: many streams, long prompts, and the shape of an 8B model."""

import argparse
import asyncio
import contextlib
import json
import shutil
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file

from footprint import megabytes
from random_model import LLAMA_8B
from serving import serving
from shardline import _hub
from shardline._bench import servers
from shardline._bench.load import Measurement, measure, throughput
from shardline._bench.report import percentiles
from shardline._bench.turns import take_turns
from shardline._bench.workloads import WORKLOADS, Prompts, Workload
from shardline._cli.flags import DEFAULT_MODEL
from shardline_router.text.tokenizer import Tokenizer

STREAMS, PEER_STREAMS = (1, 2, 4, 8, 16, 32, 160), (1, 2, 4, 8, 16, 32)


def race_once(urls: dict[str, str], workload: Workload, prompts: Prompts) -> dict[str, float]:
    """Returns each server's tokens/s on the same prompts, after a short warm-up."""
    same_prompts, warm_up = prompts.of(workload), replace(workload, output_tokens=4)

    def run(name: str, _: int) -> Measurement:
        asyncio.run(measure(urls[name], warm_up, [prompts.take(8)]))
        return asyncio.run(measure(urls[name], workload, same_prompts))

    results = take_turns(urls, 1, run)
    return {name: results.median(name, throughput) for name in urls}


def streams(prompts: Prompts, options: argparse.Namespace) -> None:
    """Each stream sends one request, of 32 tokens in and 64 out."""
    speeds: dict[str, dict[int, float]] = {"Shardline": {}}
    short_chat = replace(WORKLOADS["chat16"], unique_tokens=32, output_tokens=64)
    with serving(quantize="int4", max_concurrent_requests=max(STREAMS)) as url:
        for count in STREAMS:
            workload = replace(short_chat, streams=count, requests=count)
            with contextlib.ExitStack() as stack:
                urls = {"Shardline": url}
                if options.llama_server and count in PEER_STREAMS:
                    peer = servers.llama_server(options.llama_server, options.gguf, None, workload)
                    urls["llama-server"] = stack.enter_context(peer)
                for name, speed in race_once(urls, workload, prompts).items():
                    speeds.setdefault(name, {})[count] = speed
                    print(f"{count} streams, {name}: {speed:.1f} tokens/s", flush=True)
    if options.plot:
        plot(speeds, options.plot)


def plot(speeds: dict[str, dict[int, float]], path: Path) -> None:
    from matplotlib import pyplot, rcParams

    rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(6.4, 3.4), layout="constrained")
    for name, by_streams in speeds.items():
        axes.plot(list(by_streams), list(by_streams.values()), "o-", label=name)
    axes.set_xscale("log")
    axes.set_xticks(STREAMS, map(str, STREAMS))
    axes.minorticks_off()
    axes.set(xlabel="streams", ylabel="generated tokens/s", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def long_prompts(prompts: Prompts, _: argparse.Namespace) -> None:
    async def beside_streams(url: str) -> list[float]:
        """Returns four streams' inter-token latencies during the prefill of 4,000 tokens."""
        others, long_prompt = (
            Workload("streams", 4, 4, 32, 4000),
            Workload("long_prompt", 1, 1, 4000, 1),
        )
        measurement = Measurement()
        task = asyncio.create_task(
            measure(url, others, prompts.of(others), measurement=measurement)
        )
        await asyncio.sleep(3)
        start = time.perf_counter()
        speed = (await measure(url, long_prompt, prompts.of(long_prompt))).tokens_per_second
        print(f"4,000 tokens beside four streams: prefill at {speed:.1f} tokens/s")
        task.cancel()
        return [b - a for times in measurement.arrivals for a, b in pairwise(times) if b > start]

    with serving(quantize="int4") as url:
        gaps = asyncio.run(beside_streams(url))
        print(f"  {len(gaps)} gaps, in ms: {percentiles(gaps)}, longest {1000 * max(gaps):.0f}")
        alone = Workload("long", 1, 1, 8000, 64)
        measurement = asyncio.run(measure(url, alone, prompts.of(alone)))
        prefill, decode = (
            8000 / measurement.first_token_seconds[0],
            63 / sum(measurement.between_token_seconds),
        )
        print(f"8,000 tokens: prefill at {prefill:.1f} tokens/s, then decode at {decode:.1f}")


def write_8b(folder: Path, gptq: bool) -> float:
    """Writes a random 8B checkpoint. Returns the megabytes of its matrices, once packed."""
    hidden, width, vocab = (LLAMA_8B[f"{k}_size"] for k in ("hidden", "intermediate", "vocab"))
    shapes = {"self_attn.q": (hidden, hidden), "self_attn.o": (hidden, hidden)}
    shapes |= {f"self_attn.{k}": (hidden // 4, hidden) for k in "kv"}
    shapes |= {"mlp.gate": (width, hidden), "mlp.up": (width, hidden), "mlp.down": (hidden, width)}
    layer = {f"{k}_layernorm.weight": torch.ones(hidden) for k in ("input", "post_attention")}
    for name, (outputs, inputs) in shapes.items():
        if gptq:
            words = torch.randint(-(2**31), 2**31, (inputs // 8, outputs), dtype=torch.int32)
            zeros = torch.full((inputs // 128, outputs // 8), 0x77777777, dtype=torch.int32)
            scales = torch.full((inputs // 128, outputs), 0.002).half()
            tensors = {"qweight": words, "qzeros": zeros, "scales": scales}
        else:
            tensors = {"weight": torch.randn(outputs, inputs).half() / 100}
        layer |= {f"{name}_proj.{key}": value for key, value in tensors.items()}
    for n in range(LLAMA_8B["num_hidden_layers"]):
        named = {f"model.layers.{n}.{key}": value for key, value in layer.items()}
        save_file(named, folder / f"{n}.safetensors")
    table = torch.randn(vocab // 8, hidden).half().repeat(8, 1) / 50
    for name, value in {
        "model.embed_tokens": table,
        "lm_head": table,
        "model.norm": torch.ones(hidden),
    }.items():
        save_file({f"{name}.weight": value}, folder / f"{name}.safetensors")
    settings = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}}
    (folder / "config.json").write_text(json.dumps(LLAMA_8B | (settings if gptq else {})))
    shutil.copy(_hub.resolve(DEFAULT_MODEL, None, weights=False) / "tokenizer.json", folder)
    weights = LLAMA_8B["num_hidden_layers"] * sum(a * b for a, b in shapes.values())
    bits, table_bits = (4 + 24 / 128, 16) if gptq else (4.5, 6.5625)
    return (weights * bits + 2 * table.numel() * table_bits) / 8e6


def eight_billion(prompts: Prompts, _: argparse.Namespace) -> None:
    for name, flags in {"GPTQ": {}, "--quantize int4": {"quantize": "int4"}}.items():
        with tempfile.TemporaryDirectory() as folder:
            packed, start = write_8b(Path(folder), gptq=not flags), time.monotonic()
            with serving(model_id=folder, weight_cache_dir=Path(folder, "cache"), **flags) as url:
                seconds, processes = time.monotonic() - start, psutil.Process().children(True)
                peak = sum(megabytes(process, "VmHWM") for process in processes)
                workload = Workload("single", 1, 1, 32, 16)
                measurement = asyncio.run(measure(url, workload, prompts.of(workload)))
            print(
                f"8B, {name}: ready in {seconds:.0f} s; all processes peak at {peak:.0f} MB for "
                f"{packed:.0f} MB packed; "
                f"prefill at {32 / measurement.first_token_seconds[0]:.1f} tokens/s, "
                f"decode at {15 / sum(measurement.between_token_seconds):.1f}",
                flush=True,
            )


if __name__ == "__main__":
    parts = {"streams": streams, "long": long_prompts, "8b": eight_billion}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--llama-server", type=Path, help="a server to compare `streams` with")
    parser.add_argument("--gguf", type=Path, help="the model for --llama-server")
    parser.add_argument(
        "--plot", type=Path, help="an SVG file to plot `streams` to; needs matplotlib"
    )
    options = parser.parse_args()
    tokenizer = Tokenizer(_hub.resolve(DEFAULT_MODEL, None, weights=False))
    parts[options.part](Prompts(tokenizer, None), options)
