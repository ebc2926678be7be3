import os
from dataclasses import asdict
from typing import Annotated

from shardline import _hub
from shardline._cli import flags, logs, tgi, values
from shardline._cli.flags import count, flag
from shardline._cli.grouping import grouped
from shardline._cli.groups import BackEnds, CommonFlags, RouterFlags, ShardFlags
from shardline._errors import CommandError
from shardline._launcher.supervisor import Launch, supervise
from shardline_shard.common.errors import LoadError
from shardline_shard.common.gpus import visible_gpus


@grouped(tgi.VARIABLES)
def serve(
    common: CommonFlags,
    shard_flags: ShardFlags,
    router_flags: RouterFlags,
    aliases: tgi.Aliases,
    ignored: tgi.Ignored,
    quantize: Annotated[str | None, flag("Model", flags.QUANTIZE_HELP)] = None,
    replicas: Annotated[int, count("Sharding", "Data-parallel copies of the model.", 256)] = 1,
    max_restarts: Annotated[
        int,
        count(
            "Recovery",
            "Max restarts of one shard in a row, with no step finished between them.",
            minimum=0,
        ),
    ] = 5,
) -> None:
    """Serve a model: start a router and its shards, and restart shards that fail.

    vLLM's common flags work too, such as -tp and --max-model-len: see docs/migrating.md.
    TGI's flags are also read from the environment: --model-id is MODEL_ID."""
    logs.configure(common.json_output)
    ignored.warn()
    router_flags, shard_flags = tgi.translate(aliases, router_flags, shard_flags)
    quantization = tgi.quantization(quantize)
    values.rope_factor(shard_flags)
    num_shard, weights = shard_flags.num_shard, shard_flags.shard_weights
    with values.reported(None, LoadError):  # an old driver is refused before any download
        gpus = 0 if shard_flags.kernels == BackEnds.cpu else visible_gpus()
    if not (num_shard or weights):
        num_shard = max(1, gpus // replicas)
    size = len(values.proportions(num_shard, weights))
    if router_flags.api_key is not None:  # any user of the host could read it from a flag
        os.environ["SHARDLINE_API_KEY"] = values.api_key(router_flags.api_key).decode()
    if shard_flags.draft_model and router_flags.speculate == 0:
        raise CommandError("--draft-model does nothing with --speculate 0; leave one of them out")

    draft = _hub.resolve_draft(shard_flags.draft_model)
    folder = _hub.resolve(common.model_id, common.revision, weights=True)
    shared_flags = asdict(common) | {"model_id": folder, "revision": None}
    name = router_flags.served_model_name or common.model_id
    router = shared_flags | asdict(router_flags) | {"served_model_name": name, "api_key": None}
    shard = shared_flags | asdict(shard_flags) | {"num_shard": size, "quantize": quantization}
    shard["draft_model"] = draft
    timeouts = common.heartbeat_timeout, router_flags.graceful_termination_timeout
    supervise(Launch(router, shard, size, replicas, max_restarts, *timeouts))
