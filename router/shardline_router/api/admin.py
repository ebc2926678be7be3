"""Loads and unloads adapters, over gRPC and HTTP. Served only where there is an admin key."""

import hmac

from starlette.routing import Route

from shardline_proto import generation_pb2 as pb
from shardline_proto.generation_pb2_grpc import AdminServicer
from shardline_router.adapters.registry import Registry
from shardline_router.api.grpc import Context, describe, statuses
from shardline_router.api.http import Endpoint, Reply
from shardline_router.api.openai.routes import fields_called, send_error
from shardline_router.api.openai.schema import Document
from shardline_router.errors import Kind, RequestError


class _Unload(Document):
    lora_name: str


class _Load(_Unload):
    lora_path: str
    load_inplace: bool = False


class Admin(AdminServicer):
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def routes(self) -> list[Route]:
        """As vLLM names them."""
        handlers = {"/v1/load_lora_adapter": self._load, "/v1/unload_lora_adapter": self._unload}
        return [
            Route(path, Endpoint(handle, send_error, self._authenticate), methods=["POST"])
            for path, handle in handlers.items()
        ]

    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: Context) -> pb.Adapter:
        async with statuses(context):
            self._authenticate(_authorization(context))
            adapter = await self._registry.load(request.name, request.source, request.replace)
        return describe(adapter)

    async def UnloadAdapter(
        self, request: pb.UnloadAdapterRequest, context: Context
    ) -> pb.UnloadAdapterResponse:
        async with statuses(context):
            self._authenticate(_authorization(context))
            self._registry.unload(request.name)
        return pb.UnloadAdapterResponse()

    async def _load(self, raw: bytes, reply: Reply) -> None:
        body = _Load.parse(raw)
        with fields_called(name="lora_name", source="lora_path"):
            adapter = await self._registry.load(body.lora_name, body.lora_path, body.load_inplace)
        await reply.json({"id": adapter.name, "kind": adapter.info.kind})

    async def _unload(self, raw: bytes, reply: Reply) -> None:
        body = _Unload.parse(raw)
        with fields_called(name="lora_name"):
            self._registry.unload(body.lora_name)
        await reply.json({"id": body.lora_name, "deleted": True})

    def _authenticate(self, header: str) -> None:
        scheme, _, key = header.partition(" ")
        given = key.strip().encode(errors="replace")
        if scheme.lower() != "bearer" or not hmac.compare_digest(
            given, self._registry.options.admin_key
        ):
            raise RequestError(
                Kind.UNAUTHENTICATED, "send the admin key, as `authorization: Bearer KEY`"
            )


def _authorization(context: Context) -> str:
    return next(
        (str(v) for k, v in context.invocation_metadata() or () if k == "authorization"), ""
    )
