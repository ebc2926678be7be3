"""Helpers for the benchmarks that compare Shardline with itself."""

import asyncio
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardline._bench import servers
from shardline._bench.load import Measurement, measure, throughput
from shardline._bench.turns import take_turns
from shardline._bench.workloads import WORKLOADS, Prompts
from shardline._launcher.child import command_line
from shardline_router.text.tokenizer import Tokenizer

TURNS = 3


@contextlib.contextmanager
def serving(**flags: Any) -> Iterator[str]:
    """Runs `shardline serve` with these flags, and yields its URL. By default it never drafts."""
    with servers.running(command_line("serve", {"speculate": 0, "grpc_port": 0} | flags)) as url:
        yield url


def race(
    workload_name: str,
    tokenizer: Path,
    urls: dict[str, str],
    models: dict[str, list[str]] | None = None,
) -> dict[str, float]:
    """Prints and returns each contestant's median tokens/s, and prints its ratio to the first.

    `urls` has each contestant's server, and `models` the adapters that its requests name.
    """
    workload, prompts = WORKLOADS[workload_name], Prompts(Tokenizer(tokenizer), None)

    def run(name: str, _: int) -> Measurement:
        # New prompts for every run, as two contestants may share a server and its prefix cache.
        adapters = (models or {}).get(name, ())
        return asyncio.run(measure(urls[name], workload, prompts.of(workload), adapters))

    results = take_turns(urls, TURNS, run)
    medians = {name: results.median(name, throughput) for name in urls}
    for name, speed in medians.items():
        ratio = results.ratio(name, next(iter(urls)), throughput)
        print(f"{workload_name}, {name}: {speed:.1f} tokens/s, {ratio:.2f}x")
    return medians
