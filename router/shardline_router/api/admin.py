"""Loads and unloads adapters, over gRPC and HTTP. Served only where there is an admin key."""

from typing import Any

from shardline_proto import generation_pb2 as pb
from shardline_router.api.document import Document, about
from shardline_router.api.grpc.calls import Replies, Rpc
from shardline_router.api.grpc.replies import describe
from shardline_router.api.http import Operation
from shardline_router.api.openai.routes import OPENAI
from shardline_router.api.reply import Reply
from shardline_router.core.errors import fields_called
from shardline_router.engine.engine import Engine
from shardline_router.telemetry.calls import Call


class UnloadBody(Document):
    lora_name: str


class LoadBody(UnloadBody):
    lora_path: str
    load_inplace: bool = about("Whether it may replace one of that name.", False)


class Admin:
    def __init__(self, engine: Engine) -> None:
        self._registry = engine.pool.adapters

    def rpcs(self) -> list[Rpc]:
        return [
            Rpc("Admin/LoadAdapter", pb.LoadAdapterRequest, self._load_rpc, key="admin"),
            Rpc("Admin/UnloadAdapter", pb.UnloadAdapterRequest, self._unload_rpc, key="admin"),
        ]

    def operations(self) -> list[Operation]:
        """As vLLM names them."""
        return [
            Operation("POST", path, summary, handle, OPENAI, body, dict[str, Any], key="admin")
            for path, summary, handle, body in (
                ("/v1/load_lora_adapter", "Loads an adapter.", self._load, LoadBody),
                ("/v1/unload_lora_adapter", "Unloads an adapter.", self._unload, UnloadBody),
            )
        ]

    async def _load_rpc(self, request: pb.LoadAdapterRequest, _: Call) -> Replies:
        adapter = await self._registry.load(request.name, request.source, request.replace)
        yield [describe(adapter).SerializeToString()]

    async def _unload_rpc(self, request: pb.UnloadAdapterRequest, _: Call) -> Replies:
        self._registry.unload(request.name)
        yield [pb.UnloadAdapterResponse().SerializeToString()]

    async def _load(self, raw: bytes, reply: Reply) -> None:
        body = await LoadBody.read(raw, reply.call)
        with fields_called(name="lora_name", source="lora_path"):
            adapter = await self._registry.load(body.lora_name, body.lora_path, body.load_inplace)
        await reply.json({"id": adapter.name, "kind": adapter.info.kind})

    async def _unload(self, raw: bytes, reply: Reply) -> None:
        body = await UnloadBody.read(raw, reply.call)
        with fields_called(name="lora_name"):
            self._registry.unload(body.lora_name)
        await reply.json({"id": body.lora_name, "deleted": True})
