"""Prints the results of `shardline bench` and `shardline profile`."""

import math
import statistics
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from shardline._bench.load import Measurement, throughput
from shardline._bench.turns import Results
from shardline._bench.workloads import Workload

_MULTIPLIES = "integers", "shorts", "floats", "tiles"


def summarize(workload: Workload, results: Results[Measurement]) -> dict[str, Any]:
    """Returns the workload's entry in the output of `shardline bench --json`."""
    row: dict[str, Any] = {"workload": workload.name}
    for side, runs in results.runs.items():
        decoding = [rate for run in runs if (rate := run.decode_tokens_per_second)]
        row[side] = {
            "tokens_per_second": results.median(side, throughput),
            "decode_tokens_per_second": statistics.median(decoding) if decoding else None,
            "turns": results.values(side, throughput),
            "first_token_ms": percentiles([s for run in runs for s in run.first_token_seconds]),
            "between_tokens_ms": percentiles(
                [s for run in runs for s in run.between_token_seconds]
            ),
        }
    if "peer" in row:
        row["ratio"] = results.ratio("server", "peer", throughput)
    return row


def percentiles(seconds: list[float]) -> dict[str, float] | None:
    """Returns the 50th and 99th percentiles in milliseconds, by the nearest-rank method."""
    if not seconds:
        return None
    ordered = sorted(seconds)
    return {f"p{p}": 1000 * ordered[math.ceil(len(ordered) * p / 100) - 1] for p in (50, 99)}


def print_table(rows: list[dict[str, Any]]) -> None:
    raced = "ratio" in rows[0]
    table = Table("workload", "", box=box.SIMPLE_HEAD)
    for title in ["tokens/s", "first token\np50 / p99 ms", "between tokens\np50 / p99 ms"] + [
        "ratio"
    ] * raced:
        table.add_column(title, justify="right")
    for row in rows:
        for side in ("server", "peer")[: 1 + raced]:
            result = row[side]
            times = [
                f"{spread['p50']:.0f} / {spread['p99']:.0f}" if spread else "-"
                for spread in (result["first_token_ms"], result["between_tokens_ms"])
            ]
            ratio = [f"{row['ratio']:.2f}x"] if raced and side == "server" else []
            table.add_row(
                row["workload"], side, f"{result['tokens_per_second']:.1f}", *times, *ratio
            )
    Console().print(table)


def print_profile(profile: dict[str, Any]) -> None:
    console, limits = Console(highlight=False, markup=False), profile["limits_per_second"]
    console.print(
        f"{profile['kernels']} on {profile['threads']} threads can read "
        f"{limits['bytes'] / 1e9:.1f} GB/s, and multiply at {2 * limits['integers'] / 1e9:.0f} "
        f"Gop/s in int8, {2 * limits['shorts'] / 1e9:.0f} in int16 and "
        f"{2 * limits['floats'] / 1e9:.0f} in float32."
        + f" AMX multiplies int8 at {2 * limits['tiles'] / 1e9:.0f}."
        * ("amx" in profile["kernels"])
    )
    for row in profile["workloads"]:
        speed, limit = row["tokens_per_second"], row["limit_tokens_per_second"]
        console.print(
            f"\n{row['workload']}: {speed:.1f} tokens/s without a router, "
            f"{speed / limit:.0%} of the limit of {limit:.1f}"
        )
        for steps in row["steps"]:
            console.print(_operations_table(steps))


def _operations_table(steps: dict[str, Any]) -> Table:
    costs = steps["operations"]
    total, serial, barriers = (
        sum(cost[key] for cost in costs.values())
        for key in ("seconds", "serial_seconds", "barriers")
    )
    table = Table(
        "operation",
        title=f"mean of {steps['count']} {steps['kind']} steps: {1000 * total:.2f} ms, "
        f"{1000 * serial:.2f} of them serial, {barriers:.0f} barriers",
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
        pad_edge=False,
    )
    table.columns[0].no_wrap = True
    for title in (
        "ms",
        "of\nstep",
        "serial\nms",
        "bar-\nriers",
        "tasks\neach",
        "GB/s",
        "Gop/s",
        "of\nlimit",
    ):
        table.add_column(title, justify="right")
    for name, cost in costs.items():
        seconds, multiplies = cost["seconds"], sum(cost[key] for key in _MULTIPLIES)
        cells = [
            f"{1000 * seconds:.2f}",
            f"{seconds / total:.1%}",
            f"{1000 * cost['serial_seconds']:.2f}",
        ]
        barriers = cost["barriers"]
        cells += [f"{barriers:.0f}", f"{cost['tasks'] / barriers:.0f}"] if barriers else ["", ""]
        if cost["limit_seconds"]:
            cells += [
                f"{cost['bytes'] / seconds / 1e9:.1f}",
                f"{2 * multiplies / seconds / 1e9:.0f}",
            ]
            cells.append(f"{cost['limit_seconds'] / seconds:.0%}")
        table.add_row(name, *cells)
    return table
