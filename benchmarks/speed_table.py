"""Races Shardline against llama-server, and prints the main table of docs/performance.md.

The folder must have llama.cpp's conversions of SmolLM2: s360-bf16.gguf, s360-q4_0.gguf and
s1700-q4_k_m.gguf. All the races take about half an hour on two cores.
"""

import argparse
import asyncio
import contextlib
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serving import TURNS, serving
from shardline import _hub
from shardline._bench import report, servers
from shardline._bench.load import Measurement, measure
from shardline._bench.race import warm_up
from shardline._bench.turns import take_turns
from shardline._bench.workloads import WORKLOADS, Prompts, Workload
from shardline._launcher.child import command_line
from shardline_router.text.tokenizer import Tokenizer

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B"))
PEER = "llama-server"
LONG = Workload("decoding after 8,000 tokens", 1, 1, 8000, 64)


@dataclass(frozen=True)
class Race:
    gguf: Path  # for llama-server
    contestants: dict[str, dict[str, Any]]  # the flags of each Shardline
    workloads: list[Workload]


def races(folder: Path) -> dict[str, Race]:
    single, prefill, chat16, shared16 = (
        WORKLOADS[name] for name in ("single", "prefill", "chat16", "shared16")
    )
    q4_k_m = folder / "s1700-q4_k_m.gguf"
    return {
        "360m": Race(
            folder / "s360-q4_0.gguf",
            {"360M, int4 against Q4_0": {"model_id": SMALL, "quantize": "int4"}},
            [single, prefill, chat16, shared16, LONG],
        ),
        "bfloat16": Race(
            folder / "s360-bf16.gguf", {"360M, both bfloat16": {"model_id": SMALL}}, [single]
        ),
        "1.7b": Race(
            q4_k_m,
            {
                "1.7B, int4 against Q4_K_M": {"model_id": LARGE, "quantize": "int4"},
                "1.7B, the same Q4_K_M file": {"model_id": q4_k_m},
            },
            [single, prefill, chat16],
        ),
    }


def run_workload(urls: dict[str, str], workload: Workload, prompts: Prompts) -> dict[str, Any]:
    warm_up(urls.values(), workload, prompts)
    # Only the decoding of the long prompt is timed, so later turns may find it in the cache.
    by_turn = [prompts.of(workload) for _ in range(TURNS)]

    def run(name: str, turn: int) -> Measurement:
        result = asyncio.run(
            measure(urls[name], workload, by_turn[0 if workload is LONG else turn])
        )
        if workload is LONG:
            result.tokens_per_second = result.decode_tokens_per_second or 0
        return result

    return report.summarize(workload, take_turns(urls, TURNS, run))


def limit(flags: dict[str, Any], workload: Workload) -> float:
    """The tokens/s that the memory bandwidth and the arithmetic allow at this moment."""
    command = command_line("profile", flags | {"workloads": workload.name, "json": True})
    profile = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    speed: float = profile["workloads"][0]["limit_tokens_per_second"]
    return speed


def run_race(race: Race, program: Path, prompts: Prompts, with_limits: bool) -> None:
    with contextlib.ExitStack() as stack:
        urls = {
            name: stack.enter_context(serving(**flags)) for name, flags in race.contestants.items()
        }
        for workload in race.workloads:
            with servers.llama_server(program, race.gguf, None, workload) as peer_url:
                results = run_workload(urls | {PEER: peer_url}, workload, prompts)
            for name, flags in race.contestants.items():
                sides = results[name], results[PEER]
                ours, theirs = (side["tokens_per_second"] for side in sides)
                cells = [
                    name,
                    workload.name,
                    f"{ours:.1f}",
                    f"{theirs:.1f}",
                    f"{ours / theirs:.2f}x",
                ]
                has_limit = with_limits and workload is not LONG
                cells.append(f"{ours / limit(flags, workload):.0%}" if has_limit else "")
                gaps = (side["between_tokens_ms"] for side in sides)
                cells.append(" / ".join(f"{gap['p99']:.0f}" for gap in gaps if gap))
                turns = (", ".join(f"{turn:.1f}" for turn in side["turns"]) for side in sides)
                print("|", " | ".join([*cells, " / ".join(turns)]), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=races(Path()), help="run one of the races")
    parser.add_argument("--no-limits", action="store_true", help="do not run `shardline profile`")
    options = parser.parse_args()
    prompts = Prompts(Tokenizer(_hub.resolve(SMALL, None, weights=False)), None)
    print(f"| race | workload | Shardline | {PEER} | ratio | of the limit | p99 gap, ms | turns |")
    for name, race in races(options.folder).items():
        if options.only in (None, name):
            run_race(race, options.llama_server, prompts, not options.no_limits)
