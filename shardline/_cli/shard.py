import logging
import os
import signal
from collections.abc import Iterable
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from shardline import _hub
from shardline._cli import flags, values
from shardline._cli.flags import flag
from shardline._errors import CommandError
from shardline._launcher.parent import Parent

log = logging.getLogger(__name__)


def shard(
    model_id: flags.ModelId = flags.DEFAULT_MODEL,
    revision: flags.Revision = None,
    dtype: flags.Dtype = flags.Dtypes.auto,
    quantize: flags.Quantize = None,
    kv_cache_dtype: flags.KvCacheDtype = flags.KvCacheDtypes.auto,
    kernels: flags.Kernels = flags.BackEnds.auto,
    threads: flags.Threads = None,
    listen: Annotated[
        str | None, flag("Addresses", "HOST:PORT or unix:PATH. Default: a private Unix socket.")
    ] = None,
    collective_host: Annotated[
        str | None,
        flag(
            "Addresses",
            "This shard's address for its peers. Default: the router's for it.",
            envvar="SHARDLINE_COLLECTIVE_HOST",
        ),
    ] = None,
    max_batch_prefill_tokens: flags.MaxBatchPrefillTokens = None,
    max_concurrent_requests: Annotated[
        int,
        flag("Limits", "The router's, for a GPU to measure its memory with.", min=1, metavar="N"),
    ] = flags.CONCURRENT_REQUESTS,
    cuda_memory_fraction: flags.CudaMemoryFraction = flags.CUDA_MEMORY_FRACTION,
    num_shard: Annotated[
        int | None,
        flag("Sharding", "Shards in its replica. Default: 1.", min=1, max=1024, metavar="N"),
    ] = None,
    shard_weights: flags.ShardWeights = None,
    rank: Annotated[
        int, flag("Sharding", "Which of the shards this is, from 0.", min=0, metavar="N")
    ] = 0,
    replica_name: Annotated[
        str, flag("Sharding", "Only shards with the same name work together.")
    ] = "0",
    host_share: Annotated[
        str, flag("Sharding", "Its part of this host's cores, memory and GPUs, such as 2/4.")
    ] = "1/1",
    shm_dir: flags.ShmDir = flags.SHARED_FOLDER,
    shard_secret_file: flags.SecretFile = None,
    shard_tls_cert: flags.TlsCert = None,
    shard_tls_key: flags.TlsKey = None,
    shard_tls_ca: flags.TlsCa = None,
    heartbeat_timeout: Annotated[float, typer.Option(hidden=True)] = flags.HEARTBEAT_TIMEOUT,
    parent_fd: flags.ParentFd = None,
) -> None:
    """Start one shard, which waits for a router."""
    from shardline_shard import machine
    from shardline_shard.errors import LoadError

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))  # its router can rebuild all that it holds
    index, neighbours = values.host_share(host_share)
    cpus, own_threads = machine.host_share(index, neighbours)
    # Before any thread starts or any weight is touched, so both stay on these cores' NUMA node.
    if hasattr(os, "sched_setaffinity") and (threads or 0) <= len(cpus):
        os.sched_setaffinity(0, cpus)
    parent = None if parent_fd is None else Parent(parent_fd, heartbeat_timeout / 4)

    def progress(layers: range) -> Iterable[int]:
        console = Console(stderr=True)
        if parent and index:
            return layers
        if console.is_terminal:
            return track(layers, "Loading", console=console, transient=True)
        log.info("loading %d layers", len(layers))
        return layers

    with values.reported(parent, LoadError):
        proportions = values.proportions(num_shard, shard_weights)
        if rank >= len(proportions):
            raise CommandError(
                f"--rank is {rank}, but must be below --num-shard, which is {len(proportions)}"
            )
        address = values.address("--listen", listen) if listen else values.default_socket(rank)
        credentials = values.credentials(
            shard_secret_file, shard_tls_cert, shard_tls_key, shard_tls_ca
        )

        from shardline_shard.server import ShardOptions, start

        options = ShardOptions(
            model=_hub.resolve(model_id, revision, weights=True),
            listen=address,
            credentials=credentials,
            dtype=dtype.value,
            quantize=quantize and quantize.value,
            kv_cache_dtype=kv_cache_dtype.value,
            kernels=kernels.value,
            threads=threads or own_threads,
            rank=rank,
            proportions=proportions,
            replica=replica_name,
            collective_host=collective_host,
            shared_folder=shm_dir,
            index=index,
            neighbours=neighbours,
            seats=min(max_concurrent_requests, 65536),
            step_tokens=max_batch_prefill_tokens,
            cuda_memory_fraction=cuda_memory_fraction,
        )
        server = start(options, progress)
    if parent:
        parent.send("ready")
    else:
        log.info("shard %d of %d is ready on %s", rank, len(proportions), address)
    while server:
        signal.pause()
