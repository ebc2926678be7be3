"""The `Admin` service, which loads and unloads adapters. It exists only with an admin key."""

from shardline_proto import generation_pb2 as pb
from shardline_router.api.grpc.dispatch import Responses, Rpc
from shardline_router.api.grpc.render import adapter_message
from shardline_router.engine.engine import Engine
from shardline_router.telemetry.calls import Call


class AdminService:
    def __init__(self, engine: Engine) -> None:
        self._registry = engine.pool.adapters

    def rpcs(self) -> list[Rpc]:
        return [
            Rpc("Admin/LoadAdapter", pb.LoadAdapterRequest, self._load, key="admin"),
            Rpc("Admin/UnloadAdapter", pb.UnloadAdapterRequest, self._unload, key="admin"),
        ]

    async def _load(self, request: pb.LoadAdapterRequest, _: Call) -> Responses:
        adapter = await self._registry.load(request.name, request.source, request.replace)
        yield [adapter_message(adapter).SerializeToString()]

    async def _unload(self, request: pb.UnloadAdapterRequest, _: Call) -> Responses:
        self._registry.unload(request.name)
        yield [pb.UnloadAdapterResponse().SerializeToString()]
