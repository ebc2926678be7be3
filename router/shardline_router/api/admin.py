"""Loads and unloads adapters, over gRPC and HTTP. Served only where there is an admin key."""

from typing import Any

from shardline_proto import generation_pb2 as pb
from shardline_proto.generation_pb2_grpc import AdminServicer
from shardline_router.api.document import Document, about
from shardline_router.api.grpc.calls import Calls, Context
from shardline_router.api.grpc.replies import describe
from shardline_router.api.http import Operation, Reply
from shardline_router.api.openai.routes import OPENAI
from shardline_router.engine import Engine
from shardline_router.errors import fields_called


class UnloadBody(Document):
    lora_name: str


class LoadBody(UnloadBody):
    lora_path: str
    load_inplace: bool = about("Whether it may replace one of that name.", False)


class Admin(AdminServicer):
    def __init__(self, engine: Engine) -> None:
        self._registry = engine.pool.adapters
        self._calls = Calls(engine.telemetry, self._registry.options.admin_key, "admin")

    def operations(self) -> list[Operation]:
        """As vLLM names them."""
        return [
            Operation("POST", path, summary, handle, OPENAI, body, dict[str, Any], key="admin")
            for path, summary, handle, body in (
                ("/v1/load_lora_adapter", "Loads an adapter.", self._load, LoadBody),
                ("/v1/unload_lora_adapter", "Unloads an adapter.", self._unload, UnloadBody),
            )
        ]

    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: Context) -> pb.Adapter:
        async with self._calls.of(context, "Admin/LoadAdapter"):
            adapter = await self._registry.load(request.name, request.source, request.replace)
        return describe(adapter)

    async def UnloadAdapter(
        self, request: pb.UnloadAdapterRequest, context: Context
    ) -> pb.UnloadAdapterResponse:
        async with self._calls.of(context, "Admin/UnloadAdapter"):
            self._registry.unload(request.name)
        return pb.UnloadAdapterResponse()

    async def _load(self, raw: bytes, reply: Reply) -> None:
        body = LoadBody.parse(raw)
        with fields_called(name="lora_name", source="lora_path"):
            adapter = await self._registry.load(body.lora_name, body.lora_path, body.load_inplace)
        await reply.json({"id": adapter.name, "kind": adapter.info.kind})

    async def _unload(self, raw: bytes, reply: Reply) -> None:
        body = UnloadBody.parse(raw)
        with fields_called(name="lora_name"):
            self._registry.unload(body.lora_name)
        await reply.json({"id": body.lora_name, "deleted": True})
