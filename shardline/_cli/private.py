"""The hidden command behind `PrivateServer`: `serve`, for the process that started it."""

import json
from typing import Annotated, Any

import typer

from shardline._cli.arguments import Settings
from shardline._cli.config_file import Entry
from shardline._cli.plan import as_settings
from shardline._cli.serve import ServeCommand, serve
from shardline._errors import CommandError
from shardline._launcher.parent import Parent

_HEARTBEAT_TIMEOUT = 3600  # The owner needs none.
_OFFLINE_REQUESTS = 256  # for each replica
# Neither the environment nor a config file may change these.
_FIXED = {"hostname": "127.0.0.1", "port": 0, "grpc_port": 0} | dict.fromkeys(
    ("api_key", "api_keys_file", "tls_cert", "tls_key")
)


def private_serve(
    flags: Annotated[str, typer.Option()],  # a JSON object, with the keys of a config file
    parent_fd: Annotated[int, typer.Option()],
    for_throughput: Annotated[bool, typer.Option()] = False,
) -> None:
    owner, app = Parent(parent_fd, _HEARTBEAT_TIMEOUT), typer.Typer(add_completion=False)
    app.command(cls=_Command)(serve)
    command: Any = typer.main.get_command(app)
    command.owner, command.for_throughput = owner, for_throughput
    try:
        command.start(json.loads(flags))
    except CommandError as error:
        owner.send_error(str(error))
        raise typer.Exit(1) from None


class _Command(ServeCommand):
    owner: Parent
    for_throughput: bool

    def start(self, flags: dict[str, Any]) -> None:
        ctx = self.make_context("serve", [])
        ctx.params["config"] = flags.pop("config", None)
        entries = [Entry(name, value) for name, value in flags.items() if value is not None]
        ctx.meta["settings"], ctx.meta["notes"] = self._keys(ctx).settings(entries)
        for name in ctx.meta["settings"].keys() & as_settings(_FIXED).keys():
            label = ctx.meta["settings"][name][0][0]
            raise CommandError(
                f"{label} cannot be set, as this server is private; to share one, use "
                "`shardline serve`"
            )
        self.invoke(ctx)

    def adjust(self, ctx: Any, settings: Settings) -> None:
        ctx.params.update(_FIXED)
        if not self.for_throughput:
            return
        # Nobody watches tokens arrive, so steps may be long and full.
        if ctx.params["step_seconds"] is None:
            ctx.params["step_seconds"] = 0
        if ctx.get_parameter_source("max_concurrent_requests").name == "DEFAULT":
            each = max(_OFFLINE_REQUESTS, 2 * (ctx.params["max_batch_size"] or 0))
            ctx.params["max_concurrent_requests"] = min(each * ctx.params["replicas"], 65536)

    def on_serving(self, http: str, grpc: str) -> None:
        self.owner.send("serving", http=http, grpc=grpc)
