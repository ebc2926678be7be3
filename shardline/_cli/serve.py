import contextlib
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from shardline import _hub
from shardline._cli import admin_loads, flags, groups, tgi, values, vllm
from shardline._cli.arguments import Settings
from shardline._cli.flags import count, flag
from shardline._cli.grouping import grouped
from shardline._cli.groups import BackEnds, CommonFlags, RouterFlags, ShardFlags
from shardline._cli.plan import Configured, Plan, PlannedCommand
from shardline._errors import CommandError
from shardline._launcher.shards import ModelLaunch
from shardline._launcher.supervisor import Launch, supervise
from shardline_proto import pooling_files
from shardline_proto.text_files import FileError
from shardline_router.core.loading import LoadRequest
from shardline_shard.common.errors import LoadError
from shardline_shard.common.gpus import visible_gpus


# fmt: off
@dataclass(frozen=True)
class LauncherFlags:
    quantize: Annotated[str | None, flag("Model", flags.QUANTIZE_HELP)] = None
    replicas: Annotated[int, count("Sharding", "Data-parallel copies of the model.", 256)] = 1
    max_restarts: Annotated[int, count(
        "Recovery", "Max restarts of the router or of one shard in a row, with no step finished "
        "between them.", minimum=0,
    )] = 5
    gpus: Annotated[str | None, flag(
        "Several models", "Which of the visible GPUs the model may use, such as 0,1. Default: all.",
    )] = None
    memory_divisor: Annotated[int | None, count(
        "Several models", "The model sizes its cache for 1/N of the memory that its weights leave "
        "free. Default: 1, or enough for the models that share it.", 1024,
    )] = None
# fmt: on


@dataclass(frozen=True)
class ServeFlags:
    common: CommonFlags
    shard: ShardFlags
    router: RouterFlags
    launcher: LauncherFlags
    aliases: tgi.Aliases
    ignored: tgi.Ignored


@grouped(tgi.VARIABLES)
def serve(
    common: CommonFlags,
    shard_flags: ShardFlags,
    router_flags: RouterFlags,
    aliases: tgi.Aliases,
    ignored: tgi.Ignored,
    launcher: LauncherFlags,
    config: flags.Config = None,
) -> ServeFlags:
    """Serve a model, or several: start a router and its shards, and restart those that fail.

    vLLM's common flags work too, such as -tp and --max-model-len: see docs/migrating.md.
    TGI's flags are also read from the environment: --model-id is MODEL_ID."""
    return ServeFlags(common, shard_flags, router_flags, launcher, aliases, ignored)


class ServeCommand(PlannedCommand):
    foreign = vllm.FLAGS

    def adjust(self, ctx: Any, settings: Settings) -> None:
        # vLLM runs --max-num-seqs requests and queues more, so our default limit must not bind.
        label, size = settings.get("--max-batch-size", [("", None)])[-1]
        limit = "max_concurrent_requests"
        is_vllms = size and label.replace("_", "-").endswith("max-num-seqs")
        if is_vllms and ctx.get_parameter_source(limit).name == "DEFAULT":
            running = ctx.params["max_batch_size"] * ctx.params["replicas"]
            ctx.params[limit] = max(ctx.params[limit], min(2 * running, 65536))

    def on_serving(self, http: str, grpc: str) -> None:
        """Called with its addresses each time that a router has become ready."""

    def run(self, plan: Plan[ServeFlags]) -> None:
        server = plan.server.flags
        with plan.server.blamed():
            router, _ = tgi.translate(server.aliases, server.router, server.shard)
            if router.api_key is not None:  # any user of the host could read it from a flag
                os.environ["SHARDLINE_API_KEY"] = values.api_key(router.api_key).decode()
            values.check_keys_file(router.api_keys_file, values.api_key(router.api_key))
            has_admin = bool(values.secret(router.admin_key_file, "SHARDLINE_ADMIN_KEY"))
        every_flag = asdict(server.common) | asdict(router) | {"api_key": None}

        def load(request: LoadRequest, current: ModelLaunch | None) -> ModelLaunch:
            model = admin_loads.configure(plan, request, current.origin if current else None)
            with admin_loads.refusing():
                return _prepare(model)

        for model in plan.models:  # A mistake in the last one must not wait for any download.
            with model.blamed():
                _check(model.flags)
        supervise(
            Launch(
                {name: value for name, value in every_flag.items() if _is_server_wide(name)},
                [_prepare(model) for model in plan.models],
                plan.is_list,
                load if has_admin else None,
                server.common.heartbeat_timeout,
                router.graceful_termination_timeout,
                server.launcher.max_restarts,
                self.on_serving,
            )
        )


def _is_server_wide(name: str) -> bool:
    return f"--{name.replace('_', '-')}" in groups.SERVER_WIDE


def _check(given: ServeFlags) -> tuple[RouterFlags, ShardFlags, list[int]]:
    """Returns the flags with TGI's aliases applied, and the GPUs that the model may use."""
    router, shard = tgi.translate(given.aliases, given.router, given.shard)
    values.rope_factor(shard)
    values.proportions(shard.num_shard, shard.shard_weights)
    if shard.draft_model and router.speculate == 0:
        raise CommandError("--draft-model does nothing with --speculate 0; leave one of them out")
    with values.reported(None, LoadError):  # an old driver is refused before any download
        visible = 0 if shard.kernels == BackEnds.cpu else visible_gpus()
    if (chosen := given.launcher.gpus) is None:
        return router, shard, list(range(visible))
    gpus = [
        int(part) if re.fullmatch(r" *[0-9]{1,4} *", part) else -1 for part in chosen.split(",")
    ]
    if len(set(gpus)) < len(gpus) or not all(0 <= gpu < visible for gpu in gpus):
        raise CommandError(
            f"--gpus must list different numbers below {visible}, the count of usable GPUs, "
            f"not {chosen!r}"
        )
    return router, shard, gpus


def _prepare(model: Configured[ServeFlags]) -> ModelLaunch:
    """Checks the model's flags, and downloads it."""
    common, launcher = model.flags.common, model.flags.launcher
    model.flags.ignored.warn()
    with model.blamed():
        router, shard, gpus = _check(model.flags)
        quantization = tgi.quantization(launcher.quantize)
        draft = _hub.resolve_draft(shard.draft_model)
        folder = _hub.resolve(
            common.model_id, common.revision, weights=True, task=common.task.value
        )
    generates = True
    with contextlib.suppress(FileError):  # The router and the shards report it.
        generates = pooling_files.read(Path(folder), common.task.value) is None
    num_shard, weights = shard.num_shard, shard.shard_weights
    if not (num_shard or weights):
        num_shard = max(1, len(gpus) // launcher.replicas) if generates else 1
    size = len(values.proportions(num_shard, weights))
    name = router.served_model_name or common.model_id
    shared = asdict(common) | {"model_id": folder, "revision": None}
    router_flags = shared | asdict(router) | {"served_model_name": name}
    shard_flags = shared | asdict(shard) | {"num_shard": size, "quantize": quantization}
    return ModelLaunch(
        name=name,
        path=Path(folder),
        generates=generates,
        router_flags={k: value for k, value in router_flags.items() if not _is_server_wide(k)},
        shard_flags=shard_flags | {"draft_model": draft},
        num_shard=size,
        replicas=launcher.replicas,
        max_restarts=launcher.max_restarts,
        gpus=gpus,
        environment=_only_gpus(gpus) if launcher.gpus else {},
        memory_divisor=launcher.memory_divisor,
        origin=model,
    )


def _only_gpus(gpus: list[int]) -> dict[str, str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus]
    return {"CUDA_VISIBLE_DEVICES": ",".join(names)}
