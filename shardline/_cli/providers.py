"""Where a router gets the models that the admin API loads: from its caller, or from `serve`."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardline._cli import admin_loads, values
from shardline._cli.groups import RouterCommandFlags
from shardline._cli.plan import Configured, Plan, as_settings, layered
from shardline._cli.router_options import model_options, router_options
from shardline._errors import CommandError
from shardline._launcher.parent import Parent
from shardline_router.core.errors import ErrorKind, RequestError, invalid
from shardline_router.core.loading import AdapterRecord, LoadRequest
from shardline_router.engine.hosting import HostedModel, ModelOptions
from shardline_router.runtime.threads import in_daemon_thread
from shardline_router.serving.server import RouterOptions


class GivenShards:
    """For a router on its own. A model's origin is its `Configured`."""

    restarts_shards = is_restart = False

    def __init__(self, plan: Plan[RouterCommandFlags]) -> None:
        self._plan = plan

    def initial(self) -> RouterOptions:
        for model in self._plan.models if len(self._plan.models) > 1 else ():
            if not model.flags.shards:
                raise CommandError(f"{model.place}: this entry needs `shards`, their addresses")
        models = [self._options(model) for model in self._plan.models]
        with self._plan.server.blamed():
            return router_options(self._plan.server.flags.router, models, self._plan.is_list)

    async def provide(self, request: LoadRequest, current: ModelOptions | None) -> ModelOptions:
        if request.source and not request.shards:
            raise invalid("shards", "must list the addresses of shards that run the model")

        def prepare() -> ModelOptions:
            model = admin_loads.configure(self._plan, request, current.origin if current else None)
            with admin_loads.refusing():
                return self._options(model)

        return await in_daemon_thread(prepare)

    async def release(self, model: ModelOptions, keep: bool = False) -> None:
        """The shards go on running, and are free for any router."""

    def notify(self, model: ModelOptions, event: str, **details: Any) -> None:
        pass

    def remember(self, models: Sequence[HostedModel], is_labelled: bool) -> None:
        pass

    def _options(self, model: Configured[RouterCommandFlags]) -> ModelOptions:
        with model.blamed():
            return replace(_options(model.flags), origin=model)


class LaunchedShards:
    """For a router that `serve` started. A model's origin is the launcher's number for it."""

    restarts_shards = True

    def __init__(self, plan: Plan[RouterCommandFlags], parent: Parent) -> None:
        self._plan, self._parent = plan, parent
        self.is_restart = False

    def initial(self) -> RouterOptions:
        """After a restart, it has the models and adapters that the previous router had."""
        reply = self._parent.ask("models").result()
        models = [self._options(m["model"], m["flags"], m["adapters"]) for m in reply["models"]]
        is_list = reply["is_labelled"] or not models
        self.is_restart = reply["is_restart"]
        return router_options(self._plan.server.flags.router, models, is_list)

    async def provide(self, request: LoadRequest, current: ModelOptions | None) -> ModelOptions:
        if request.shards:
            raise invalid("shards", "must be left out, as `serve` starts the shards itself")
        reply = await self._ask(
            "load", request=vars(request), model=current.origin if current else None
        )
        if "refusal" in reply:
            raise RequestError(ErrorKind[reply["kind"]], reply["refusal"], reply["field"])
        try:
            with admin_loads.refusing():
                number, flags = reply["model"], reply["flags"]
                return await in_daemon_thread(lambda: self._options(number, flags))
        except Exception:
            await self._ask("unload", model=reply["model"])
            raise

    async def release(self, model: ModelOptions, keep: bool = False) -> None:
        await self._ask("unload", model=model.origin, keep=keep)

    def notify(self, model: ModelOptions, event: str, **details: Any) -> None:
        self._parent.send(event, model=model.origin, **details)

    def remember(self, models: Sequence[HostedModel], is_labelled: bool) -> None:
        served = [(m.options.origin, m.engine.pool.adapters.records) for m in models]
        self._parent.send("served", models=served, is_labelled=is_labelled)

    def _options(
        self, number: int, flags: dict[str, Any], adapters: list[list[Any]] | None = None
    ) -> ModelOptions:
        settings = layered(self._plan.server.settings, as_settings(flags))
        options = replace(_options(self._plan.read(settings)), origin=number)
        if adapters is None:
            return options
        records = [AdapterRecord(*fields) for fields in adapters]
        pool = replace(options.pool, adapters=replace(options.pool.adapters, previous=records))
        return replace(options, pool=pool)

    async def _ask(self, event: str, **details: Any) -> dict[str, Any]:
        return await asyncio.wrap_future(self._parent.ask(event, **details))


def _options(flags: RouterCommandFlags) -> ModelOptions:
    addresses = (
        [values.address("--shards", text) for text in flags.shards.split(",")]
        if flags.shards
        else [values.default_socket(rank) for rank in range(flags.num_shard)]
    )
    return model_options(flags.common, flags.router, flags.link, addresses)
