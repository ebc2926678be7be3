"""The `Admin` service, which loads and unloads models and adapters. It needs an admin key."""

from shardline_proto import generation_pb2 as pb
from shardline_router.api.grpc.dispatch import Responses, Rpc
from shardline_router.api.grpc.info import model_message
from shardline_router.api.grpc.render import adapter_message
from shardline_router.api.translation import json_object, run_request_work
from shardline_router.core.errors import renaming_fields
from shardline_router.engine.hosting import LoadRequest
from shardline_router.engine.models import Models
from shardline_router.telemetry.calls import Call


class AdminService:
    def __init__(self, models: Models) -> None:
        self._models = models

    def rpcs(self) -> list[Rpc]:
        return [
            Rpc("Admin/LoadAdapter", pb.LoadAdapterRequest, self._load_adapter, key="admin"),
            Rpc("Admin/UnloadAdapter", pb.UnloadAdapterRequest, self._unload_adapter, key="admin"),
            Rpc("Admin/LoadModel", pb.LoadModelRequest, self._load_model, key="admin"),
            Rpc("Admin/UnloadModel", pb.UnloadModelRequest, self._unload_model, key="admin"),
        ]

    async def _load_adapter(self, request: pb.LoadAdapterRequest, call: Call) -> Responses:
        adapter = await self._models.load_adapter(
            call, request.model, request.name, request.source, request.replace
        )
        yield [adapter_message(adapter).SerializeToString()]

    async def _unload_adapter(self, request: pb.UnloadAdapterRequest, _: Call) -> Responses:
        self._models.unload_adapter(request.name)
        yield [pb.UnloadAdapterResponse().SerializeToString()]

    async def _load_model(self, message: pb.LoadModelRequest, call: Call) -> Responses:
        request = await run_request_work(call, lambda: _load_request(message))
        with renaming_fields(flags="flags_json"):
            engine = await self._models.load(request)
        yield [model_message(engine).SerializeToString()]

    async def _unload_model(self, request: pb.UnloadModelRequest, _: Call) -> Responses:
        await self._models.unload(request.name)
        yield [pb.UnloadModelResponse().SerializeToString()]


def _load_request(message: pb.LoadModelRequest) -> LoadRequest:
    return LoadRequest(
        name=message.name,
        source=message.source,
        revision=message.revision,
        shards=list(message.shards),
        flags=json_object(message.flags_json or "{}", "flags_json"),
        replace=message.replace,
    )
