"""Starts a shard: checks its address, loads its share of the model, and listens."""

import gc
import os
import socket
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import grpc

from shardline_proto.link import CHANNEL_OPTIONS, Address, Credentials
from shardline_proto.shard_pb2_grpc import add_ShardServicer_to_server
from shardline_shard import device
from shardline_shard.draft_model import check_draft, load_draft
from shardline_shard.errors import LoadError
from shardline_shard.load import load, tokenizer_digest
from shardline_shard.parallel.rendezvous import Rendezvous
from shardline_shard.service import ShardService

STEP_TOKENS = {"cpu": 256, "cuda": 4096}
_OPTIONS = [
    *CHANNEL_OPTIONS,
    ("grpc.so_reuseport", 0),
    # Frees the shard when its router's host vanishes without closing the connection.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


@dataclass(frozen=True)
class ShardOptions:
    model: Path  # a folder, or a GGUF file
    draft_model: Path | None  # the same; only for rank 0
    listen: Address
    credentials: Credentials
    dtype: str
    quantize: str | None
    kv_cache_dtype: str
    kernels: str
    threads: int
    rank: int
    proportions: tuple[float, ...]
    replica: str
    collective_host: str | None
    shared_folder: Path
    index: int  # among the shards on this host
    neighbours: int  # how many those are
    seats: int
    step_tokens: int | None
    cuda_memory_fraction: float
    cuda_graphs: bool
    rope_factor: float | None


def start(options: ShardOptions, progress: Callable[[range], Iterable[int]]) -> grpc.Server:
    listen, credentials = options.listen, options.credentials
    if listen.port is not None and not credentials.secret:
        raise LoadError(
            f"a shard on {listen} needs a secret that only its router knows; "
            "set SHARDLINE_SHARD_SECRET or pass --shard-secret-file, on both"
        )
    _check_free(listen)
    host = "127.0.0.1" if listen.port is None else listen.host
    host = options.collective_host or ("" if host in ("0.0.0.0", "::") else host)
    rendezvous = Rendezvous(options.rank, len(options.proportions), host, options.shared_folder)

    if options.draft_model:
        check_draft(options.draft_model, options.model)
    model = load(
        options.model, options.dtype, options.quantize, options.kernels, options.threads,
        options.rank, options.proportions, progress, options.index, options.kv_cache_dtype,
        options.rope_factor,
    )  # fmt: skip
    draft = None
    if options.draft_model:
        draft = load_draft(
            options.draft_model, options.dtype, options.quantize, options.kernels,
            options.threads, options.index,
        )  # fmt: skip
    for own in (model, draft):
        if own and not options.cuda_graphs and own.decoder.ops.device.type == "cuda":
            own.decoder.ops.fallbacks.add("graphs")
    step_tokens = options.step_tokens or STEP_TOKENS[model.decoder.ops.device.type]
    service = ShardService(
        model,
        draft,
        rendezvous,
        replica=options.replica,
        tokenizer_digest=tokenizer_digest(options.model),
        kv_bytes=device.kv_bytes(
            model,
            options.seats,
            step_tokens,
            options.neighbours,
            options.cuda_memory_fraction,
            draft,
        ),
        seats=options.seats,
        step_tokens=step_tokens,
        secret=credentials.secret,
    )
    gc.freeze()  # or a full collection walks all of torch, in the middle of a step

    server = grpc.server(ThreadPoolExecutor(8), options=_OPTIONS)
    add_ShardServicer_to_server(service, server)
    mask = os.umask(0o077)  # a Unix socket is for this user alone
    try:
        if (tls := credentials.tls) and listen.port is not None:
            pairs = [(tls.key, tls.certificate)]
            server.add_secure_port(
                str(listen), grpc.ssl_server_credentials(pairs, tls.authority, True)
            )
        else:
            server.add_insecure_port(str(listen))
    except RuntimeError:
        raise LoadError(f"cannot listen on {listen}; check --listen and any TLS files") from None
    finally:
        os.umask(mask)
    server.start()
    return server


def _check_free(address: Address) -> None:
    """Before loading, and because gRPC would silently take a live Unix socket over."""
    try:
        if address.port is not None:
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            socket.create_server((address.host, address.port), family=family).close()
            return
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(address.host) == 0:
                raise OSError(0, "another shard is there")
        if not os.access(Path(address.host).parent, os.W_OK):
            raise OSError(0, "its folder is missing or not writable")
    except OSError as error:
        reason = error.strerror or error
        raise LoadError(
            f"cannot listen on {address}: {reason}; choose another with --listen"
        ) from None
