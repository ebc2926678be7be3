"""The command line. Each command imports only what it needs, so the router never loads torch."""

import logging
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from shardline._cli import logs, output
from shardline._cli.arguments import ModelCommand
from shardline._cli.batch import BatchCommand, batch
from shardline._cli.bench import bench
from shardline._cli.health import health
from shardline._cli.private import private_serve
from shardline._cli.profile import profile
from shardline._cli.quantize import quantize
from shardline._cli.router import RouterCommand, router
from shardline._cli.serve import ServeCommand, serve
from shardline._cli.shard import shard
from shardline._cli.talk import chat, generate
from shardline._errors import CommandError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_CLASSES = {
    serve: ServeCommand,
    router: RouterCommand,
    batch: BatchCommand,
    chat: None,
    generate: None,
    health: None,
}
for command in (serve, chat, generate, batch, router, shard, health, bench, profile, quantize):
    app.command(cls=_CLASSES.get(command, ModelCommand))(command)
app.command(hidden=True)(private_serve)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"shardline {version('shardline')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """A fast, small server for large language models."""


def main() -> None:
    for name, value in {
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_VERBOSITY": "error",
        "TOKENIZERS_PARALLELISM": "false",
        "OPENBLAS_NUM_THREADS": "1",  # numpy's thread pool is never used
        "GRPC_VERBOSITY": "NONE",  # gRPC's logs are not JSON, and any client can trigger them
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }.items():
        os.environ.setdefault(name, value)
    logs.configure()
    try:
        app(prog_name="shardline")
    except CommandError as error:
        if logs.in_json():
            logging.getLogger(__name__).critical("%s", error)
        else:
            output.stderr.write(f"error: {error}", droppable=False)
            output.stderr.flush()
        sys.exit(1)
