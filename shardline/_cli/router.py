import asyncio
import logging
import signal
from typing import TYPE_CHECKING, Annotated, Any

from shardline._cli import flags, logs, values
from shardline._cli.flags import flag
from shardline._cli.grouping import grouped
from shardline._cli.groups import CommonFlags, LinkFlags, RouterCommandFlags, RouterFlags
from shardline._cli.plan import Plan, PlannedCommand
from shardline._launcher import watchdogs
from shardline._launcher.parent import Parent

if TYPE_CHECKING:
    from shardline_router.engine.hosting import Provider
    from shardline_router.serving.server import RouterOptions

log = logging.getLogger(__name__)


@grouped()
def router(
    common: CommonFlags,
    router_flags: RouterFlags,
    link: LinkFlags,
    shards: Annotated[
        str | None,
        flag(
            "Addresses",
            "A comma-separated list of HOST:PORT or unix:PATH. A DNS name stands for all its "
            "addresses. Default: the socket of a local `shardline shard`.",
        ),
    ] = None,
    num_shard: Annotated[
        int, flags.count("Sharding", "Without --shards: how many local shards to look for.", 1024)
    ] = 1,
    config: flags.Config = None,
    parent_fd: flags.ParentFd = None,
) -> RouterCommandFlags:
    """Start a router, which waits for its shards."""
    return RouterCommandFlags(common, router_flags, link, shards, num_shard, parent_fd)


class RouterCommand(PlannedCommand):
    def run(self, plan: Plan[RouterCommandFlags]) -> None:
        import uvloop

        from shardline._cli.providers import GivenShards, LaunchedShards
        from shardline_router.core.errors import StartupError

        given = plan.server.flags
        timeout, fd = given.common.heartbeat_timeout, given.parent_fd
        parent = None if fd is None else Parent(fd, timeout)
        provider = LaunchedShards(plan, parent) if parent else GivenShards(plan)
        with values.reported(parent, StartupError):
            uvloop.run(_run(provider.initial(), provider, parent, timeout))


async def _run(
    options: "RouterOptions", provider: "Provider", parent: Parent | None, heartbeat_timeout: float
) -> None:
    from shardline._cli.banner import banner
    from shardline_router.serving.server import Router

    with watchdogs.watch_loading(parent, heartbeat_timeout):
        server = Router(options, provider)
    # Not earlier: loading the tokenizers and the adapters may block the loop for a long time.
    watchdogs.watch_event_loop(parent, heartbeat_timeout)
    loop, listeners = asyncio.get_running_loop(), server.listeners
    loop.add_signal_handler(signal.SIGINT, server.stop)
    loop.add_signal_handler(signal.SIGTERM, server.drain)

    def on_failure(message: dict[str, Any]) -> None:
        loop.call_soon_threadsafe(server.models.give_up, message["model"], message["reason"])

    if parent:
        parent.on_stop = lambda reason: loop.call_soon_threadsafe(server.stop, reason)
        parent.on_failure = on_failure
        # A restarted router must have the same ports and limits, whichever models it has by then.
        settled = {
            "port": listeners.http.port,
            "grpc_port": listeners.grpc.port,
            "payload_limit": options.api.max_request_bytes,
            "max_connections": options.api.max_connections,
            "request_memory": -(-options.request_memory >> 20),
        }
        parent.send("started", flags=settled)
    else:
        shards = ", ".join(str(shard) for model in options.models for shard in model.pool.shards)
        log.info("listening on %s://%s; waiting for %s", listeners.scheme, listeners.http, shards)

    def on_ready() -> None:
        if parent:
            parent.send("serving", http=str(listeners.http), grpc=str(listeners.grpc))
        if provider.is_restart:
            log.info("the router is serving again")
        elif logs.in_json():
            where = {"http": str(listeners.http), "grpc": str(listeners.grpc)}
            names = ", ".join(engine.model_id for engine in server.models)
            log.info("serving %s", names, extra={"fields": where})
        else:
            logs.announce(banner(server, options.api.requires_key))

    await server.run(on_ready)
