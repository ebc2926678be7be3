"""Routes that load and unload adapters, named as in vLLM. They exist only with an admin key."""

from typing import Any

from shardline_router.api.http.body import JsonModel, documented
from shardline_router.api.http.endpoint import Operation
from shardline_router.api.http.response import ResponseWriter
from shardline_router.api.openai.routes import OPENAI
from shardline_router.core.errors import renaming_fields
from shardline_router.engine.engine import Engine


class UnloadBody(JsonModel):
    lora_name: str


class LoadBody(UnloadBody):
    lora_path: str
    load_inplace: bool = documented("Whether it may replace one of that name.", False)


class AdminRoutes:
    def __init__(self, engine: Engine) -> None:
        self._registry = engine.pool.adapters

    def operations(self) -> list[Operation]:
        return [
            Operation("POST", path, summary, handle, OPENAI, body, dict[str, Any], key="admin")
            for path, summary, handle, body in (
                ("/v1/load_lora_adapter", "Loads an adapter.", self._load, LoadBody),
                ("/v1/unload_lora_adapter", "Unloads an adapter.", self._unload, UnloadBody),
            )
        ]

    async def _load(self, raw: bytes, response: ResponseWriter) -> None:
        body = await LoadBody.read(raw, response.call)
        with renaming_fields(name="lora_name", source="lora_path"):
            adapter = await self._registry.load(body.lora_name, body.lora_path, body.load_inplace)
        await response.json({"id": adapter.name, "kind": adapter.info.kind})

    async def _unload(self, raw: bytes, response: ResponseWriter) -> None:
        body = await UnloadBody.read(raw, response.call)
        with renaming_fields(name="lora_name"):
            self._registry.unload(body.lora_name)
        await response.json({"id": body.lora_name, "deleted": True})
