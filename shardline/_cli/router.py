import asyncio
import json
import logging
import shlex
import signal
from typing import TYPE_CHECKING, Annotated

from shardline import _hub
from shardline._cli import flags, values
from shardline._cli.flags import flag
from shardline._launcher.parent import Parent
from shardline_proto.link import Address

if TYPE_CHECKING:
    from shardline_router.server import Router, RouterOptions

log = logging.getLogger(__name__)


def router(
    model_id: flags.ModelId = flags.DEFAULT_MODEL,
    revision: flags.Revision = None,
    served_model_name: Annotated[
        str | None, flag("Model", "What clients call the model. Default: --model-id.")
    ] = None,
    shards: Annotated[
        str | None,
        flag(
            "Addresses",
            "HOST:PORT or unix:PATH, with commas between. A DNS name stands for all its "
            "addresses. Default: a lone local shard's socket.",
        ),
    ] = None,
    lora_adapters: flags.LoraAdapters = None,
    control_vectors: flags.ControlVectors = None,
    adapter_memory: flags.AdapterMemory = None,
    admin_key_file: flags.AdminKeyFile = None,
    adapter_folder: flags.AdapterFolder = None,
    hostname: flags.Hostname = "127.0.0.1",
    port: flags.Port = flags.PORT,
    grpc_port: flags.GrpcPort = flags.GRPC_PORT,
    max_total_tokens: flags.MaxTotalTokens = None,
    max_input_tokens: flags.MaxInputTokens = None,
    max_batch_prefill_tokens: flags.MaxBatchPrefillTokens = None,
    max_concurrent_requests: flags.MaxConcurrentRequests = flags.CONCURRENT_REQUESTS,
    kv_cache_tokens: flags.KvCacheTokens = None,
    num_shard: Annotated[
        int,
        flag(
            "Sharding",
            "Without --shards: how many local shards to look for.",
            min=1,
            max=1024,
            metavar="N",
        ),
    ] = 1,
    reduce_dtype: flags.ReduceDtype = flags.ReduceDtypes.float32,
    heartbeat_timeout: flags.HeartbeatTimeout = flags.HEARTBEAT_TIMEOUT,
    recovery_timeout: flags.RecoveryTimeout = flags.RECOVERY_TIMEOUT,
    graceful_termination_timeout: flags.TerminationTimeout = flags.TERMINATION_TIMEOUT,
    shard_secret_file: flags.SecretFile = None,
    shard_tls_cert: flags.TlsCert = None,
    shard_tls_key: flags.TlsKey = None,
    shard_tls_ca: flags.TlsCa = None,
    parent_fd: flags.ParentFd = None,
) -> None:
    """Start a router, which waits for its shards."""
    import uvloop

    from shardline_router.adapters.registry import AdapterOptions
    from shardline_router.errors import StartupError
    from shardline_router.limits import LimitFlags
    from shardline_router.replicas.pool import PoolOptions
    from shardline_router.server import RouterOptions

    parent = None if parent_fd is None else Parent(parent_fd)
    with values.reported(parent, StartupError):
        pool = PoolOptions(
            shards=[values.address("--shards", text) for text in shards.split(",")]
            if shards
            else [values.default_socket(rank) for rank in range(num_shard)],
            credentials=values.credentials(
                shard_secret_file, shard_tls_cert, shard_tls_key, shard_tls_ca
            ),
            limits=LimitFlags(
                max_input_tokens,
                max_total_tokens,
                max_batch_prefill_tokens,
                max_concurrent_requests,
                kv_cache_tokens,
            ),
            reduce_dtype=reduce_dtype.value,
            heartbeat_timeout=heartbeat_timeout,
            recovery_timeout=recovery_timeout,
            adapters=AdapterOptions(
                values.adapters(lora_adapters, control_vectors),
                int(adapter_memory * 2**20) if adapter_memory else None,
                values.secret(admin_key_file, "SHARDLINE_ADMIN_KEY"),
                adapter_folder,
            ),
        )
        folder = _hub.resolve(model_id, revision, weights=False)
        name = served_model_name or model_id
        options = RouterOptions(
            name, folder, hostname, port, grpc_port, graceful_termination_timeout, pool
        )
        uvloop.run(_run(options, parent))


async def _run(options: "RouterOptions", parent: Parent | None) -> None:
    from shardline_router.server import Router

    notify = parent.send if parent else lambda event, **details: None
    server = Router(options, notify)
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, server.stop)
    loop.add_signal_handler(signal.SIGTERM, server.drain)
    if parent:
        parent.on_stop = lambda reason: loop.call_soon_threadsafe(server.stop, reason)
    else:
        shards = ", ".join(map(str, options.pool.shards))
        log.info("listening on http://%s; waiting for %s", server.listeners.http, shards)

    def on_ready() -> None:
        notify("ready")
        print(_banner(server), flush=True)

    await server.run(on_ready)


def _banner(server: "Router") -> str:
    engine, listeners = server.engine, server.listeners
    info, limits = engine.served.info, engine.served.limits
    if engine.tokenizer.template:
        route, body = (
            "chat/completions",
            {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64},
        )
    else:
        route, body = "completions", {"prompt": "Hello", "max_tokens": 64}
    http, devices = listeners.http, f"{len(info.proportions)} x {info.kernels}"
    local = Address("localhost", http.port) if http.host in ("0.0.0.0", "::") else http
    return f"""
Serving {engine.model_id}: {info.quantization or info.dtype} on {devices}
  context {limits.max_total_tokens} tokens, KV cache {limits.kv_cache_tokens} tokens
  HTTP  http://{http}
  gRPC  {listeners.grpc}
Try:
  curl http://{local}/v1/{route} -d {shlex.quote(json.dumps(body))}
"""
