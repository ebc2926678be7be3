"""Runs workloads on one server, or on two in turns, so that both meet the same conditions."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvloop

from shardline import _hub
from shardline._bench import report, servers
from shardline._bench.load import Measurement, measure, model_name
from shardline._bench.turns import take_turns
from shardline._bench.workloads import Prompts, Workload
from shardline._errors import CommandError
from shardline._urls import base_url
from shardline_router.core.errors import StartupError
from shardline_router.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Race:
    """The servers to measure. Without `url`, Shardline is started with the next three fields."""

    url: str | None
    model_id: str | None
    quantize: str | None
    threads: int | None
    peer_url: str | None
    llama_server: tuple[Path, Path] | None  # the program and its GGUF file


def run(
    race: Race, workloads: list[Workload], turns: int, seed: int | None
) -> list[dict[str, Any]]:
    with contextlib.ExitStack() as stack:
        if race.url:
            url = base_url(race.url)
        else:
            assert race.model_id
            url = stack.enter_context(servers.shardline(race.model_id, race.quantize, race.threads))
        folder = _hub.resolve(race.model_id or uvloop.run(model_name(url)), None, weights=False)
        try:
            prompts = Prompts(Tokenizer(folder), seed)
        except StartupError as error:
            raise CommandError(str(error)) from None
        return [_run_workload(race, url, workload, prompts, turns) for workload in workloads]


def warm_up(urls: Iterable[str], workload: Workload, prompts: Prompts) -> None:
    """Sends each server as many short requests as the workload has streams."""
    short = dataclasses.replace(
        workload, requests=workload.streams, unique_tokens=32, shared_tokens=0, output_tokens=4
    )
    for url in urls:
        uvloop.run(measure(url, short, prompts.of(short)))


def _run_workload(
    race: Race, url: str, workload: Workload, prompts: Prompts, turns: int
) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        urls = {"server": url}
        if race.llama_server:
            urls["peer"] = stack.enter_context(
                servers.llama_server(*race.llama_server, race.threads, workload)
            )
        elif race.peer_url:
            urls["peer"] = base_url(race.peer_url)
        warm_up(urls.values(), workload, prompts)
        prompts_by_turn = [prompts.of(workload) for _ in range(turns)]

        def run_turn(side: str, turn: int) -> Measurement:
            result = uvloop.run(measure(urls[side], workload, prompts_by_turn[turn]))
            speed = f"{result.tokens_per_second:.1f} tokens/s"
            print(f"{workload.name} {turn + 1}/{turns}, {side}: {speed}", file=sys.stderr)
            return result

        return report.summarize(workload, take_turns(urls, turns, run_turn))
