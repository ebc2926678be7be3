import os
from dataclasses import asdict
from typing import Annotated

from shardline import _hub
from shardline._cli import flags, logs, tgi, values
from shardline._cli.flags import count, flag
from shardline._cli.grouping import grouped
from shardline._cli.groups import BackEnds, Common, ForRouter, ForShards
from shardline._errors import CommandError
from shardline._launcher.gpus import visible_gpus
from shardline._launcher.supervisor import Launch, supervise


@grouped(tgi.VARIABLES)
def serve(
    common: Common,
    for_shards: ForShards,
    for_router: ForRouter,
    spellings: tgi.Spellings,
    ignored: tgi.Ignored,
    quantize: Annotated[str | None, flag("Model", flags.QUANTIZE_HELP)] = None,
    replicas: Annotated[int, count("Sharding", "Copies of the model.", 256)] = 1,
    max_restarts: Annotated[
        int, count("Recovery", "Of one shard, with no step finished between them.", least=0)
    ] = 5,
) -> None:
    """Serve a model: start a router and its shards, and restart shards that fail.

    TGI's flags are also read from the environment: --model-id is MODEL_ID."""
    logs.configure(common.json_output)
    ignored.warn()
    for_router, for_shards = tgi.translate(spellings, for_router, for_shards)
    quantization = tgi.quantization(quantize)
    values.rope_factor(for_shards)
    num_shard, weights = for_shards.num_shard, for_shards.shard_weights
    if not (num_shard or weights or for_shards.kernels == BackEnds.cpu):
        num_shard = max(1, visible_gpus() // replicas)
    size = len(values.proportions(num_shard, weights))
    if for_router.api_key is not None:  # not as a flag, which any user of the host could read
        os.environ["SHARDLINE_API_KEY"] = values.api_key(for_router.api_key).decode()
    if for_shards.draft_model and for_router.speculate == 0:
        raise CommandError("--draft-model does nothing with --speculate 0; leave one of them out")

    draft = _hub.resolve_draft(for_shards.draft_model)
    folder = _hub.resolve(common.model_id, common.revision, weights=True)
    both = asdict(common) | {"model_id": folder, "revision": None}
    name = for_router.served_model_name or common.model_id
    router = both | asdict(for_router) | {"served_model_name": name, "api_key": None}
    shard = both | asdict(for_shards) | {"num_shard": size, "quantize": quantization}
    shard["draft_model"] = draft
    timeouts = common.heartbeat_timeout, for_router.graceful_termination_timeout
    supervise(Launch(router, shard, size, replicas, max_restarts, *timeouts))
