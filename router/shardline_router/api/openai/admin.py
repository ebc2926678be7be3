"""Routes that load and unload models, and adapters as in vLLM. They need an admin key."""

from typing import Any

from shardline_router.api.http.body import JsonModel, List, documented
from shardline_router.api.http.endpoint import Operation
from shardline_router.api.http.response import ResponseWriter
from shardline_router.api.openai.routes import OPENAI
from shardline_router.core.errors import excerpt, invalid, renaming_fields
from shardline_router.core.loading import LoadRequest
from shardline_router.engine.engine import TASK_NAMES
from shardline_router.engine.models import Models


class UnloadBody(JsonModel):
    lora_name: str


class LoadBody(UnloadBody):
    lora_path: str
    load_inplace: bool = documented("Whether it may replace one of that name.", False)
    model: str | None = documented("Its base model. Default: the first that generates.")


class UnloadModelBody(JsonModel):
    name: str


class LoadModelBody(JsonModel):
    model: str = documented(
        "A Hub id, or a path in --model-folder. Default: the model that has, or had, the name.", ""
    )
    name: str = documented("What clients will send as `model`. Default: `model`.", "")
    revision: str = documented("A branch, tag or commit on the Hub.", "")
    shards: List[str] = documented("Their addresses, unless `serve` started the router.", [])
    flags: dict[str, Any] = documented("As in a model's entry in a config file.", {})
    replace: bool = documented("Whether it may swap out a model of that name.", False)


class AdminRoutes:
    def __init__(self, models: Models) -> None:
        self._models = models

    def operations(self) -> list[Operation]:
        return [
            Operation("POST", path, summary, handle, OPENAI, body, dict[str, Any], key="admin")
            for path, summary, handle, body in (
                ("/v1/load_lora_adapter", "Loads an adapter.", self._load, LoadBody),
                ("/v1/unload_lora_adapter", "Unloads an adapter.", self._unload, UnloadBody),
                ("/v1/load_model", "Loads or swaps a model.", self._load_model, LoadModelBody),
                ("/v1/unload_model", "Unloads a model.", self._unload_model, UnloadModelBody),
            )
        ]

    async def _load(self, raw: bytes, response: ResponseWriter) -> None:
        body = await LoadBody.read(raw, response.call)
        with renaming_fields(name="lora_name", source="lora_path"):
            adapter = await self._models.load_adapter(
                response.call, body.model, body.lora_name, body.lora_path, body.load_inplace
            )
        await response.json({"id": adapter.name, "kind": adapter.info.kind})

    async def _unload(self, raw: bytes, response: ResponseWriter) -> None:
        body = await UnloadBody.read(raw, response.call)
        with renaming_fields(name="lora_name"):
            self._models.unload_adapter(body.lora_name)
        await response.json({"id": body.lora_name, "deleted": True})

    async def _load_model(self, raw: bytes, response: ResponseWriter) -> None:
        body = await LoadModelBody.read(raw, response.call)
        # Other routes ignore unknown keys, but here one is probably a setting in the wrong place.
        if unknown := next(iter(body.model_extra or {}), None):
            raise invalid("flags", f"is where settings go; {excerpt(unknown)} is not a field")
        request = LoadRequest(
            name=body.name,
            source=body.model,
            revision=body.revision,
            shards=body.shards,
            flags=body.flags,
            replace=body.replace,
        )
        with renaming_fields(source="model"):
            engine = await self._models.load(request)
        await response.json({"id": engine.model_id, "task": TASK_NAMES[engine.task]})

    async def _unload_model(self, raw: bytes, response: ResponseWriter) -> None:
        body = await UnloadModelBody.read(raw, response.call)
        await self._models.unload(body.name)
        await response.json({"id": body.name, "deleted": True})
