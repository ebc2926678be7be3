"""What the benchmarks that race Shardline against itself share."""

import asyncio
import contextlib
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardline._bench import servers
from shardline._bench.load import measure
from shardline._bench.workloads import WORKLOADS, Prompts
from shardline._launcher.child import command_line
from shardline_router.text.tokenizer import Tokenizer


@contextlib.contextmanager
def serving(**flags: Any) -> Iterator[str]:
    with servers.running(command_line("serve", flags | {"grpc_port": 0})) as url:
        yield url


def race(
    workload: str, tokenizer: Path, urls: dict[str, str], models: dict[str, list[str]] | None = None
) -> dict[str, float]:
    """Prints and gives the median tokens/s of three turns each, with ratios to the first."""
    own, prompts = WORKLOADS[workload], Prompts(Tokenizer(tokenizer), None)
    speeds: dict[str, list[float]] = {name: [] for name in urls}
    for _ in range(3):
        for name, url in urls.items():
            turn = asyncio.run(measure(url, own, prompts.of(own), (models or {}).get(name, ())))
            speeds[name].append(turn.tokens_per_second)
    medians = {name: statistics.median(turns) for name, turns in speeds.items()}
    for name, speed in medians.items():
        print(
            f"{workload}, {name}: {speed:.1f} tokens/s, {speed / next(iter(medians.values())):.2f}x"
        )
    return medians
