import math
import statistics
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from shardline._bench.load import Turn
from shardline._bench.workloads import Workload


def summarize(workload: Workload, results: dict[str, list[Turn]]) -> dict[str, Any]:
    row: dict[str, Any] = {"workload": workload.name}
    for side, turns in results.items():
        speeds = [turn.tokens_per_second for turn in turns]
        row[side] = {
            "tokens_per_second": statistics.median(speeds),
            "turns": speeds,
            "first_token_ms": _percentiles([s for turn in turns for s in turn.first_token_seconds]),
            "between_tokens_ms": _percentiles(
                [s for turn in turns for s in turn.between_token_seconds]
            ),
        }
    if "peer" in row:
        row["ratio"] = row["server"]["tokens_per_second"] / row["peer"]["tokens_per_second"]
    return row


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    """By nearest rank."""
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
            own = row[side]
            times = [
                f"{spread['p50']:.0f} / {spread['p99']:.0f}" if spread else "-"
                for spread in (own["first_token_ms"], own["between_tokens_ms"])
            ]
            ratio = [f"{row['ratio']:.2f}x"] if raced and side == "server" else []
            table.add_row(row["workload"], side, f"{own['tokens_per_second']:.1f}", *times, *ratio)
    Console().print(table)
