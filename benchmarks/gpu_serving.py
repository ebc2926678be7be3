"""Runs `shardline bench` through the router, on random weights of Llama-3.1-8B's shape.

`make gpu-check` runs it. As many servers as fit on the GPU start side by side, and are then
measured one at a time. Under TRITON_INTERPRET=1 it runs a toy shape, which only tests the script.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import random_checkpoint
from random_model import LLAMA_8B
from shardline import Client
from shardline._bench.workloads import Workload, named
from shardline._launcher.child import command_line

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
SHAPES = {
    "8b": LLAMA_8B,
    "3b": LLAMA_8B | dict(zip(_SIZES, (3072, 8192, 28, 24), strict=True)),
    "1b": LLAMA_8B | dict(zip(_SIZES, (2048, 8192, 16, 32), strict=True)),
    "toy": LLAMA_8B
    | dict(zip(_SIZES, (128, 128, 1, 2), strict=True))
    | {"num_key_value_heads": 1, "vocab_size": 512, "max_position_embeddings": 64},
}
# The bits of the weights, and the server's own flags.
CONFIGURATIONS = {
    "16bit": (16, []),
    "4bit": (4, []),
    "16bit-deterministic": (16, ["--deterministic"]),
    "4bit-deterministic": (4, ["--deterministic"]),
}
WORKLOADS = "batch1,batch32,batch256,prefill16"
TOY_WORKLOADS = "1x4x3,2x4x3,2x8x1"
_WORKING_BYTES = 6 << 30  # a server's CUDA context, graphs, activations, logits and margin
_MEMORY_FRACTION = 0.95  # the server's default


@dataclass(frozen=True)
class Plan:
    """A shape, and the workloads that its servers must have room for."""

    shape: str
    workloads: list[Workload]

    @property
    def config(self) -> dict[str, Any]:
        return SHAPES[self.shape]

    @property
    def streams(self) -> int:
        return max(workload.streams for workload in self.workloads)

    @property
    def cache_tokens(self) -> int:
        """Enough that no request is preempted. The warm-up of `shardline bench` needs 36."""
        return max(w.streams * (max(w.length, 36) + 16) for w in self.workloads)

    def server_bytes(self, configuration: str) -> int:
        kv_width = random_checkpoint.matrices(self.config)["self_attn.k_proj"][0]
        cache = self.cache_tokens * self.config["num_hidden_layers"] * 4 * kv_width
        weights = random_checkpoint.weight_bytes(self.config, CONFIGURATIONS[configuration][0])
        return weights + cache + _WORKING_BYTES

    def waves(self, configurations: list[str], usable_bytes: float) -> list[list[str]]:
        """Groups the servers that fit together. Each counts with its peak, so that its own
        measurement of free memory leaves room for its cache whenever it is taken."""
        waves: list[list[str]] = []
        for name in configurations:
            if not waves or sum(map(self.server_bytes, [*waves[-1], name])) > usable_bytes:
                waves.append([])
            waves[-1].append(name)
        return waves


class Server:
    """A `shardline serve` whose log is printed as it comes, under the configuration's name."""

    def __init__(self, name: str, model: Path, flags: list[str]) -> None:
        self.name, self.model, self.log = name, model, list[str]()
        self.addresses: list[str] = []  # HTTP, then gRPC
        self.start_seconds, self._started, self._ready = 0.0, time.monotonic(), threading.Event()
        command = command_line("serve", {"model_id": model, "port": 0, "grpc_port": 0})
        self._process = subprocess.Popen(
            [*command, *flags], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        assert self._process.stdout
        for line in self._process.stdout:
            seconds = time.monotonic() - self._started
            self.log.append(line.rstrip())
            if line.strip() and " INFO request " not in line:
                print(f"[{self.name} {seconds:5.1f} s] {line}", end="", flush=True)
            if not self._ready.is_set() and (found := _ADDRESS_LINE.search(line)):
                self.addresses.append(found[1])
                if len(self.addresses) == 2:
                    self.start_seconds = seconds
                    self._ready.set()
        self._ready.set()

    def wait(self) -> None:
        """Returns when the server is ready, or has exited."""
        self._ready.wait()

    def stop(self) -> None:
        self._process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(15)
        self._process.kill()
        self._process.wait()


_ADDRESS_LINE = re.compile(r"(?:HTTP|gRPC)\b.*?(127\.0\.0\.1:\d+)")


def measure(server: Server, workloads: str, turns: int) -> Iterator[str]:
    """Yields the lines of the server's results. Raises RuntimeError if it fails."""
    if len(server.addresses) < 2:
        raise RuntimeError("it did not start:\n" + "\n".join(server.log[-20:]))
    http, grpc = server.addresses
    with Client(grpc) as client:
        info = client.info()
        yield (
            f"{server.name}: {info.kernels}, {info.dtype}, ready in {server.start_seconds:.0f} s, "
            f"fallbacks: {', '.join(info.fallbacks) or 'none'}"
        )
        flags = {"url": http, "peer_url": f"grpc://{grpc}", "model_id": server.model}
        command = command_line("bench", flags | {"workloads": workloads, "turns": turns})
        bench = subprocess.run([*command, "--json"], stdout=subprocess.PIPE, text=True)
        if bench.returncode:
            raise RuntimeError("`shardline bench` failed:\n" + "\n".join(server.log[-20:]))
        for row in json.loads(bench.stdout):
            cells = [row[side][key] for side in ("server", "peer") for key in _COLUMNS]
            text = "".join(f"{cell:>10,.0f}" if cell else f"{'-':>10}" for cell in cells)
            yield f"  {row['workload']:12}{text}{row['server']['first_token_ms']['p50']:14,.0f}"
        load = client.info().load
    if load.preemptions or load.recoveries:
        raise RuntimeError(f"it had {load.preemptions} preemptions, {load.recoveries} recoveries")


_COLUMNS = "tokens_per_second", "decode_tokens_per_second"
_HEADER = """\
tokens/s over the whole run, and while every stream is decoding. gRPC is with `coalesce`.
                    HTTP  decoding      gRPC  decoding  first token, ms"""


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, names = parser.add_argument, list(CONFIGURATIONS)
    add("--configurations", nargs="+", choices=names, default=names)
    add("--shape", choices=SHAPES, help="Default: the largest that fits")
    add("--workloads", default=TOY_WORKLOADS if INTERPRETED else WORKLOADS)
    add("--turns", type=int, default=1, help="runs of each workload; the median is reported")
    add("--one-at-a-time", action="store_true", help="so that no start disturbs another's timing")
    add("--flags", type=shlex.split, default=[], help="more flags for every server")
    add("--checkpoints", type=Path, help="a folder that keeps them for the next run")
    add("--figures", type=Path, help="a file that gets the results as they come")
    return parser.parse_args()


def usable_bytes() -> float:
    if not torch.cuda.is_available():
        return float("inf")
    free, total = torch.cuda.mem_get_info()
    return free - (1 - _MEMORY_FRACTION) * total


def largest_plan(options: argparse.Namespace, usable: float) -> Plan:
    shapes = [options.shape] if options.shape else ["toy"] if INTERPRETED else ["8b", "3b", "1b"]
    plans = [Plan(shape, named(options.workloads)) for shape in shapes]
    fitting = (p for p in plans if max(map(p.server_bytes, options.configurations)) <= usable)
    return next(fitting, plans[-1])


def write_checkpoints(
    plan: Plan, options: argparse.Namespace, stack: contextlib.ExitStack
) -> dict[int, Path]:
    """Returns the folder for each number of bits."""
    widths = {CONFIGURATIONS[name][0] for name in options.configurations}
    if not (parent := options.checkpoints):
        needed = sum(random_checkpoint.weight_bytes(plan.config, bits) for bits in widths)
        shm = Path("/dev/shm")
        has_room = shm.is_dir() and shutil.disk_usage(shm).free > 1.5 * needed
        parent = stack.enter_context(tempfile.TemporaryDirectory(dir=shm if has_room else None))
    gpu = torch.cuda.is_available()
    dtype, device = (torch.bfloat16, "cuda") if gpu else (torch.float16, "cpu")
    folders = {bits: Path(parent, f"{plan.shape}-{bits}bit") for bits in widths}
    for bits, folder in folders.items():
        if not (folder / "tokenizer.json").exists():  # which is written last
            start = time.monotonic()
            shutil.rmtree(folder, ignore_errors=True)
            random_checkpoint.write(folder, plan.config, bits, dtype, torch.device(device))
            print(f"wrote {folder} in {time.monotonic() - start:.0f} s", flush=True)
    torch.cuda.empty_cache()
    return folders


def server_flags(plan: Plan, servers: int) -> list[str]:
    flags = ["--num-shard=1", "--speculate=0", "--max-restarts=0"]
    flags += [f"--kv-cache-tokens={plan.cache_tokens}", f"--max-concurrent-requests={plan.streams}"]
    flags += [f"--threads={max(1, len(os.sched_getaffinity(0)) // servers)}"]
    if INTERPRETED:
        flags += ["--kernels=cuda", "--max-batch-prefill-tokens=16"]
    return flags


def main() -> None:
    options, usable = parse_options(), usable_bytes()
    plan, failed = largest_plan(options, usable), False
    lines = [f"The {plan.shape} shape, with random weights.", _HEADER]

    def record(line: str) -> None:
        lines.append(line)
        print(line, flush=True)
        if options.figures:
            options.figures.write_text("\n".join(lines))

    with contextlib.ExitStack() as files:
        folders = write_checkpoints(plan, options, files)
        for wave in plan.waves(options.configurations, 0 if options.one_at_a_time else usable):
            with contextlib.ExitStack() as running:
                servers = []
                for name in wave:
                    bits, own_flags = CONFIGURATIONS[name]
                    flags = [*server_flags(plan, len(wave)), *own_flags, *options.flags]
                    servers.append(Server(name, folders[bits], flags))
                    running.callback(servers[-1].stop)
                for server in servers:
                    server.wait()
                for server in servers:
                    try:
                        for line in measure(server, options.workloads, options.turns):
                            record(line)
                    except RuntimeError as error:
                        failed = True
                        record(f"{server.name} FAILED: {error}")
    print("", *lines, sep="\n")
    sys.exit(failed)


if __name__ == "__main__":
    main()
