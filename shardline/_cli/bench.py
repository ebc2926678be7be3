import json
from pathlib import Path
from typing import Annotated

import typer

from shardline._cli import flags
from shardline._cli.flags import flag
from shardline._errors import CommandError

WORKLOAD_NAMES = "single,prefill,chat16,shared16"
Workloads = Annotated[
    str,
    typer.Option(
        help="A comma-separated list of workloads. For GPUs there are also batch1, batch32, "
        "batch256 and prefill16. 8x512x64 is 8 streams with 512 tokens in and 64 out."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]


def bench(
    url: Annotated[
        str | None,
        typer.Option(
            help="Any OpenAI-compatible server, or grpc://HOST:PORT for Shardline's gRPC. "
            "Default: start Shardline with --model-id."
        ),
    ] = None,
    workloads: Workloads = WORKLOAD_NAMES,
    turns: Annotated[
        int, typer.Option(min=1, help="Runs of each workload; the median is reported.")
    ] = 3,
    seed: Annotated[
        int | None,
        typer.Option(help="Picks the prompts. Default: random, to avoid prefix cache hits."),
    ] = None,
    as_json: AsJson = False,
    model_id: Annotated[
        str | None,
        flag(
            "Model",
            "The model, whose tokenizer also builds the prompts. Default: the server's model, "
            "or SmolLM2-360M.",
        ),
    ] = None,
    quantize: flags.Quantize = None,
    threads: Annotated[
        int | None,
        flag("Model", "Threads of each server that this starts. Default: all cores.", min=1),
    ] = None,
    peer_url: Annotated[
        str | None, flag("Race", "The URL of a second server, measured in turns with the first.")
    ] = None,
    llama_server: Annotated[
        Path | None,
        flag(
            "Race",
            "The path of llama.cpp's server, to start as the second server.",
            exists=True,
            dir_okay=False,
        ),
    ] = None,
    gguf: Annotated[
        Path | None, flag("Race", "The model for --llama-server.", exists=True, dir_okay=False)
    ] = None,
) -> None:
    """Measure a server's speed, or race it against another."""
    from shardline._bench import report
    from shardline._bench.race import Race, run
    from shardline._bench.workloads import named

    chosen = named(workloads)
    if bool(llama_server) != bool(gguf) or (llama_server and peer_url):
        raise CommandError("to race, give either --peer-url, or --llama-server with --gguf")
    race = Race(
        url=url,
        model_id=model_id or (None if url else flags.DEFAULT_MODEL),
        quantize=quantize,
        threads=threads,
        peer_url=peer_url,
        llama_server=(llama_server, gguf) if llama_server and gguf else None,
    )
    rows = run(race, chosen, turns, seed)
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        report.print_table(rows)
