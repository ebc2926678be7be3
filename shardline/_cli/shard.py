import logging
import os
import signal
from collections.abc import Callable, Iterable
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from shardline import _hub
from shardline._cli import flags, logs, values
from shardline._cli.flags import count, flag
from shardline._cli.grouping import grouped
from shardline._cli.groups import CommonFlags, LinkFlags, ShardFlags
from shardline._errors import CommandError
from shardline._launcher import watchdogs
from shardline._launcher.parent import Parent

log = logging.getLogger(__name__)


def _exit_on_signals(after: Callable[[], None] = lambda: None) -> None:
    def stop(*_: object) -> None:
        after()
        os._exit(0)  # the router can rebuild a shard's state

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)


@grouped()
def shard(
    common: CommonFlags,
    shard_flags: ShardFlags,
    link: LinkFlags,
    quantize: flags.Quantize = None,
    listen: Annotated[
        str | None, flag("Addresses", "HOST:PORT or unix:PATH. Default: a private Unix socket.")
    ] = None,
    collective_host: Annotated[
        str | None,
        flag(
            "Addresses",
            "The address at which other shards reach this one. Default: the one the router uses.",
            envvar="SHARDLINE_COLLECTIVE_HOST",
        ),
    ] = None,
    rank: Annotated[
        int, flag("Sharding", "This shard's tensor-parallel rank, from 0.", min=0, metavar="N")
    ] = 0,
    replica_name: Annotated[
        str, flag("Sharding", "Only shards with the same name form a replica.")
    ] = "0",
    host_share: Annotated[
        str,
        flag(
            "Sharding", "Its part of this host's cores, memory and GPUs: 2/4 is the second of four."
        ),
    ] = "1/1",
    shards_per_gpu: Annotated[
        int | None,
        count(
            "Sharding",
            "How many shards divide this GPU's memory, or without one the host's. Default: from "
            "--host-share and the visible GPUs.",
            1 << 20,
        ),
    ] = None,
    parent_fd: flags.ParentFd = None,
    log_label: Annotated[str, typer.Option(hidden=True)] = "",
) -> None:
    """Start one shard, which waits for a router."""
    from shardline_shard.common import machine
    from shardline_shard.common.errors import LoadError

    logs.configure(common.json_output, log_label)
    _exit_on_signals()
    local_rank, local_world_size = values.host_share(host_share)
    cpus, default_threads = machine.host_partition(local_rank, local_world_size)
    # Pin before starting threads or loading weights, so that both stay on these cores' NUMA node.
    if hasattr(os, "sched_setaffinity") and (shard_flags.threads or 0) <= len(cpus):
        os.sched_setaffinity(0, cpus)
    parent = None if parent_fd is None else Parent(parent_fd, common.heartbeat_timeout)

    def progress(layers: range) -> Iterable[int]:
        console = Console(stderr=True)
        if parent and local_rank:
            return layers
        if console.is_terminal and not (common.json_output or log_label):
            return track(layers, "Loading", console=console, transient=True)
        log.info("loading %d layers", len(layers))
        return layers

    with values.reported(parent, LoadError):
        proportions = values.proportions(shard_flags.num_shard, shard_flags.shard_weights)
        if rank >= len(proportions):
            raise CommandError(
                f"--rank is {rank}, but must be below --num-shard, which is {len(proportions)}"
            )
        address = values.address("--listen", listen) if listen else values.default_socket(rank)
        credentials = values.credentials(link)

        with watchdogs.watch_loading(parent, common.heartbeat_timeout):
            from shardline_shard.offload.tiers import OffloadSettings
            from shardline_shard.ops.interface import CudaSettings
            from shardline_shard.serving.server import ShardOptions, start
            from shardline_shard.weights.cache import CacheSettings

        options = ShardOptions(
            model=_hub.resolve(
                common.model_id, common.revision, weights=True, task=common.task.value
            ),
            draft_model=None if rank else _hub.resolve_draft(shard_flags.draft_model),
            listen=address,
            credentials=credentials,
            dtype=shard_flags.dtype.value,
            quantize=quantize and quantize.value,
            kv_cache_dtype=shard_flags.kv_cache_dtype.value,
            kernels=shard_flags.kernels.value,
            threads=shard_flags.threads or default_threads,
            rank=rank,
            proportions=proportions,
            replica=replica_name,
            collective_host=collective_host,
            shared_folder=shard_flags.shm_dir,
            local_rank=local_rank,
            local_world_size=local_world_size,
            shards_per_gpu=shards_per_gpu,
            slots=min(common.max_concurrent_requests, 65536),
            step_tokens=common.max_batch_prefill_tokens,
            cuda_memory_fraction=shard_flags.cuda_memory_fraction,
            cuda_settings=CudaSettings(
                graphs=shard_flags.cuda_graphs != "0",
                deterministic=shard_flags.deterministic,
                fp8_activations=shard_flags.fp8_activations,
            ),
            weight_cache=CacheSettings.of(
                shard_flags.weight_cache_dir, shard_flags.weight_cache_gb
            ),
            rope_factor=values.rope_factor(shard_flags),
            task=common.task.value,
            text_only=common.text_only,
            offload=OffloadSettings.of(
                shard_flags.kv_offload_gb, shard_flags.kv_offload_dir, shard_flags.kv_offload_dir_gb
            ),
        )
        with watchdogs.watch_loading(parent, common.heartbeat_timeout):
            server = start(options, progress)
        _exit_on_signals(after=server.flush)
        if parent:
            parent.send("ready")
        else:
            log.info("shard %d of %d is ready on %s", rank, len(proportions), address)
        try:
            server.run(common.heartbeat_timeout / 4)
        except LoadError as error:
            watchdogs.exit_now(parent, str(error))
