import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from shardline._cli import flags, logs, tgi, values, vllm
from shardline._cli.arguments import ModelCommand
from shardline._cli.flags import count, flag, seconds, switch
from shardline._cli.grouping import grouped
from shardline._cli.groups import CommonFlags, RouterFlags, ShardFlags
from shardline._cli.serve import LauncherFlags
from shardline._errors import CommandError
from shardline._urls import base_url

_SOME_FAILED = 3  # the exit status
_LOW_PRIORITY = 100
_PANEL = "Batch"


# fmt: off
@dataclass(frozen=True)
class BatchFlags:
    input: Annotated[Path, typer.Option(
        "--input", "-i", help="The requests, as JSON lines in OpenAI's batch format.",
        rich_help_panel=_PANEL, dir_okay=False,
    )]
    output: Annotated[Path, typer.Option(
        "--output", "-o", help="The file for the results. If it has some, the run goes on from "
        "there.", rich_help_panel=_PANEL, dir_okay=False,
    )]
    retry_failed: Annotated[bool, switch(
        _PANEL, "--retry-failed", "Remove the failures from the output, and run their lines again.",
    )] = False
    url: Annotated[str | None, flag(
        _PANEL, "Feed this running server, with the key in $SHARDLINE_API_KEY. --model-id then "
        "replaces every line's model. Default: start a private server.",
    )] = None
    priority: Annotated[int | None, flag(
        _PANEL, f"For lines that have none; lower runs first. Default with --url: {_LOW_PRIORITY}.",
        min=-2**31, max=2**31 - 1, metavar="N",
    )] = None
    concurrency: Annotated[int | None, count(
        _PANEL, "Max open requests. Default: the server's --max-concurrent-requests, or half of "
        "that with --url.", 65536,
    )] = None
    retry_timeout: Annotated[float, seconds(
        _PANEL, "How long the server may be down before the run stops.",
    )] = 600.0
# fmt: on


@grouped()
def batch(
    own: BatchFlags,
    common: CommonFlags,
    shard_flags: ShardFlags,
    router_flags: RouterFlags,
    aliases: tgi.Aliases,
    ignored: tgi.Ignored,
    launcher: LauncherFlags,
    config: flags.Config = None,
) -> BatchFlags:
    """Answer a file of requests in OpenAI's batch format. Run it again to go on after a stop.

    It takes the flags of `serve`.
    Exit status: 0 if all lines succeeded, 3 if some failed, 1 if it stopped."""
    return own


class BatchCommand(ModelCommand):
    """The flags of `serve` are checked here, and then passed on as they were given."""

    foreign = (
        vllm.FLAGS
        | dict.fromkeys(("-i", "--input-file"), vllm.Flag(lambda path: {"--input": path}))
        | dict.fromkeys(("-o", "--output-file"), vllm.Flag(lambda path: {"--output": path}))
    )

    def invoke(self, ctx: Any) -> None:
        from shardline._offline.batch.job import BatchOptions, run

        logs.configure(ctx.params["json_output"])
        own: BatchFlags = super().invoke(ctx)
        server_flags = self._server_flags(ctx)
        url, priority = own.url, own.priority
        if url is not None:
            for name in sorted(server_flags.keys() - {"model-id", "json-output"}):
                fix = "set $SHARDLINE_API_KEY" if name == "api-key" else "that server has its own"
                raise CommandError(f"--{name} does nothing with --url; {fix}")
            url, priority = base_url(url), _LOW_PRIORITY if priority is None else priority
        options = BatchOptions(
            input=Path("/dev/stdin") if own.input == Path("-") else own.input,
            output=own.output,
            retry_failed=own.retry_failed,
            retry_timeout=own.retry_timeout,
            concurrency=own.concurrency,
            priority=priority,
            has_bar=sys.stderr.isatty() and not logs.in_json(),
            server_flags=server_flags,
            url=url,
            key=values.api_key(None).decode() if url else "",
            model=server_flags.get("model-id") if url else None,
        )
        if run(options):
            raise typer.Exit(_SOME_FAILED)

    def _server_flags(self, ctx: Any) -> dict[str, Any]:
        own = {field.name for field in fields(BatchFlags)}
        return {
            name.replace("_", "-"): value
            for name, value in ctx.params.items()
            if name not in own and ctx.get_parameter_source(name).name == "COMMANDLINE"
        }
