import asyncio
import json
import logging
import shlex
import signal
from typing import TYPE_CHECKING, Annotated

from shardline._cli import flags, logs, values
from shardline._cli.flags import flag
from shardline._cli.grouping import grouped
from shardline._cli.groups import CommonFlags, LinkFlags, RouterFlags
from shardline._launcher import watchdogs
from shardline._launcher.parent import Parent
from shardline_proto.link import Address

if TYPE_CHECKING:
    from shardline_router.serving.server import Router, RouterOptions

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
    parent_fd: flags.ParentFd = None,
) -> None:
    """Start a router, which waits for its shards."""
    import uvloop

    from shardline._cli.router_options import model_options, router_options
    from shardline_router.core.errors import StartupError

    logs.configure(common.json_output)
    parent = None if parent_fd is None else Parent(parent_fd, common.heartbeat_timeout)
    with values.reported(parent, StartupError):
        addresses = (
            [values.address("--shards", text) for text in shards.split(",")]
            if shards
            else [values.default_socket(rank) for rank in range(num_shard)]
        )
        uvloop.run(
            _run(
                router_options(
                    router_flags, [model_options(common, router_flags, link, addresses)], False
                ),
                parent,
            )
        )


async def _run(options: "RouterOptions", parent: Parent | None) -> None:
    from shardline_router.serving.server import Router

    notify = parent.send if parent else lambda event, **details: None
    with watchdogs.watch_loading(parent, options.models[0].pool.heartbeat_timeout):
        server = Router(
            options,
            __import__("types").SimpleNamespace(
                notify=lambda _, event, **details: notify(event, **details)
            ),
        )
    # Not earlier: loading the tokenizer and the adapters may block the loop for a long time.
    watchdogs.watch_event_loop(parent, options.models[0].pool.heartbeat_timeout)
    notify("started")
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, server.stop)
    loop.add_signal_handler(signal.SIGTERM, server.drain)
    if parent:
        parent.on_stop = lambda reason: loop.call_soon_threadsafe(server.stop, reason)
    else:
        shards = ", ".join(map(str, options.models[0].pool.shards))
        listeners = server.listeners
        log.info("listening on %s://%s; waiting for %s", listeners.scheme, listeners.http, shards)

    def on_ready() -> None:
        notify("ready")
        if logs.in_json():
            where = {"http": str(server.listeners.http), "grpc": str(server.listeners.grpc)}
            log.info("serving %s", options.models[0].name, extra={"fields": where})
        else:
            logs.announce(_banner(server, bool(options.api.key)))

    await server.run(on_ready)


def _banner(server: "Router", has_key: bool) -> str:
    engine, listeners = server.models.find(None), server.listeners
    info, limits = engine.model_info.info, engine.model_info.limits
    if engine.tokenizer.template:
        route, body = (
            "chat/completions",
            {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64},
        )
    else:
        route, body = "completions", {"prompt": "Hello", "max_tokens": 64}
    http, devices = listeners.http, f"{len(info.proportions)} x {info.kernels}"
    local = Address("localhost", http.port) if http.host in ("0.0.0.0", "::") else http
    scheme, key = listeners.scheme, ' -H "authorization: Bearer $KEY"' * has_key
    return f"""
Serving {engine.model_id}: {info.quantization or info.dtype} on {devices}
  context {limits.max_total_tokens} tokens, KV cache {limits.kv_cache_tokens} tokens
  HTTP  {scheme}://{http}, with a playground for browsers, and /docs
  gRPC  {listeners.grpc}
Try:
  curl {scheme}://{local}/v1/{route}{key} -d {shlex.quote(json.dumps(body))}
"""
