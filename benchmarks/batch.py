"""The memory of `shardline batch` on a long file, and its speed beside `shardline bench`'s."""

import argparse
import asyncio
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

from serving import serving
from shardline import _hub
from shardline._bench.load import measure
from shardline._bench.turns import take_turns
from shardline._bench.workloads import Prompts, Workload
from shardline._cli.flags import DEFAULT_MODEL
from shardline._launcher.child import command_line
from shardline_router.text.tokenizer import Tokenizer

TINY = {
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
}
ROLES = ("batch", "private-serve", "router", "shard")


def run_batch(
    bodies: Iterable[dict[str, Any]], flags: dict[str, Any], poll_seconds: float
) -> tuple[dict[str, Any], dict[str, list[float]]]:
    """Returns the command's summary, and each of its processes' resident MB over time."""
    with tempfile.TemporaryDirectory() as name:
        paths = {key: Path(name, key) for key in ("input", "output")}
        with paths["input"].open("w") as file:
            for index, body in enumerate(bodies):
                line = {"custom_id": f"line-{index}", "url": "/v1/completions", "body": body}
                print(json.dumps(line), file=file)
        sizes, log, start = {role: [] for role in ROLES}, Path(name, "log"), time.monotonic()
        command = command_line("batch", flags | paths | {"json_output": True})
        with log.open("w") as stderr, psutil.Popen(command, stderr=stderr) as batch:
            while batch.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                    for process in (batch, *batch.children(recursive=True)):
                        if (role := process.cmdline()[4]) in sizes:
                            sizes[role].append(process.memory_info().rss / 1e6)
                with contextlib.suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                    batch.wait(poll_seconds)
        if batch.returncode:
            sys.exit(log.read_text())
        entries = map(json.loads, log.read_text().splitlines())
        summary = next(entry for entry in entries if entry["message"] == "finished")
        with paths["output"].open() as file:
            assert sum(1 for _ in file) == index + 1 == summary["succeeded"]
        return summary | {"whole_seconds": time.monotonic() - start}, sizes


def memory(lines: int) -> None:
    import torch

    import random_checkpoint

    with tempfile.TemporaryDirectory() as name:
        random_checkpoint.write(
            model := Path(name, "m"), TINY, 16, torch.float16, torch.device("cpu")
        )
        # The prefix cache takes memory until it is full, so it is one that both runs fill.
        flags, runs = {"model_id": model, "threads": 1, "kv_cache_tokens": 65536}, []
        for count in (lines // 10, lines):
            bodies = (
                {"prompt": f"{i * 7919 % count} is the number of this line. " * 2, "max_tokens": 2}
                for i in range(count)
            )
            summary, sizes = run_batch(bodies, flags, 0.2)
            runs.append(sizes)
            print(f"{count:,} lines took {summary['whole_seconds']:.0f} s")
    # The router's garbage takes some 20,000 lines to reach its bound, so the halves show more.
    for role in ROLES:
        short, long = (run[role] for run in runs)
        first, second = max(long[: len(long) // 2]), max(long[len(long) // 2 :])
        print(
            f"{role}: peaks of {max(short):.0f} and {max(long):.0f} MB, "
            f"{max(long) / max(short):.2f}x; second half / first: {second / first:.2f}x"
        )


def speed(args: argparse.Namespace) -> None:
    """Both sides get new prompts of one length, greedy replies of one length, and no drafts."""
    flags = {"model_id": args.model_id, "quantize": "int4", "speculate": 0}
    prompts = Prompts(Tokenizer(_hub.resolve(args.model_id, None, weights=False)), None)
    settings = {"max_tokens": args.output_tokens, "temperature": 0, "ignore_eos": True}

    def bench(streams: int) -> float:
        workload = Workload("", streams, streams, args.prompt_tokens, args.output_tokens)
        return asyncio.run(measure(url, workload, prompts.of(workload))).tokens_per_second

    def batch() -> float:
        bodies = (settings | {"prompt": prompts.take(args.prompt_tokens)} for _ in range(lines))
        summary, _ = run_batch(bodies, flags, 5)
        assert summary["generated_tokens"] == lines * args.output_tokens
        print(f"batch: {summary['seconds']} s, or {summary['whole_seconds']:.1f} s with its start")
        return float(summary["tokens_per_second"])

    lines = args.lines or 384
    with serving(**flags, max_concurrent_requests=max(args.streams)) as url:
        bench(min(args.streams))  # warms up
        sweep = {streams: bench(streams) for streams in args.streams}
        print("bench:", ", ".join(f"{n} streams {rate:.1f}" for n, rate in sweep.items()))
        best = max(sweep, key=sweep.__getitem__)
        sides = {"batch": batch, "bench": lambda: bench(best)}
        results = take_turns(sides, args.turns, lambda side, _: sides[side]())
    for side, rates in results.runs.items():
        turns = ", ".join(f"{rate:.1f}" for rate in rates)
        print(f"{side}: {statistics.median(rates):.1f} tokens/s ({turns})")
    print(f"batch / bench at {best} streams: {results.ratio('batch', 'bench', float):.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["memory", "speed"])
    parser.add_argument("--lines", type=int, help="default: 100,000 for memory, 384 for speed")
    parser.add_argument("--model-id", default=DEFAULT_MODEL)
    parser.add_argument("--streams", type=int, nargs="+", default=[16, 32, 64, 128, 256])
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--output-tokens", type=int, default=32)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    memory(args.lines or 100_000) if args.part == "memory" else speed(args)


if __name__ == "__main__":
    main()
