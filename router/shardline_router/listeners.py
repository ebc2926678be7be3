"""The router's two ports."""

import asyncio
import os
import socket

import grpc
import uvicorn
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shardline_proto import generation_pb2
from shardline_proto.generation_pb2_grpc import (
    add_AdminServicer_to_server,
    add_GenerationServicer_to_server,
)
from shardline_proto.link import Address
from shardline_router.api.admin import Admin
from shardline_router.api.app import application
from shardline_router.api.grpc import GenerationService
from shardline_router.engine import Engine
from shardline_router.errors import StartupError
from shardline_router.limits import MAX_REQUEST_BYTES

_SERVICE = generation_pb2.DESCRIPTOR.services_by_name["Generation"].full_name
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.max_send_message_length", -1),
]


def bind(host: str, port: int, flag: str) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(
            address, family=family, backlog=2048, dualstack_ipv6=host == "::"
        )
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None) or 0
        raise StartupError(
            f"cannot listen on {Address(host, port)}: {os.strerror(code) if code > 0 else error}; "
            f"choose another {flag} or --hostname"
        ) from None


class Listeners:
    def __init__(self, engine: Engine, host: str, port: int, grpc_port: int) -> None:
        self._socket = bind(host, port, "--port")
        self.http = Address(*self._socket.getsockname()[:2])
        config = uvicorn.Config(
            application(engine), lifespan="off", log_config=None, log_level="warning",
            access_log=False, server_header=False, ws="none", timeout_keep_alive=75,
        )  # fmt: skip
        config.load()
        self._uvicorn = uvicorn.Server(config)
        self._uvicorn.lifespan = config.lifespan_class(config)

        bind(host, grpc_port, "--grpc-port").close()  # gRPC would not say why it failed
        self._grpc = grpc.aio.server(options=_OPTIONS)
        self._health = health.aio.HealthServicer()
        add_GenerationServicer_to_server(GenerationService(engine), self._grpc)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        names = [_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        if engine.pool.adapters.options.admin_key:
            add_AdminServicer_to_server(Admin(engine.pool.adapters), self._grpc)
            names.append(generation_pb2.DESCRIPTOR.services_by_name["Admin"].full_name)
        reflection.enable_server_reflection(names, self._grpc)
        bound = self._grpc.add_insecure_port(str(Address(self.http.host, grpc_port)))
        self.grpc = Address(self.http.host, bound)

    async def start(self) -> None:
        await self._health.set("liveness", health_pb2.HealthCheckResponse.SERVING)
        await self.set_ready(False)
        await self._grpc.start()
        # Not serve(): it takes the signals, and wakes ten times a second when idle.
        await self._uvicorn.startup([self._socket])

    async def set_ready(self, ready: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", _SERVICE):
            await self._health.set(name, statuses.SERVING if ready else statuses.NOT_SERVING)

    async def stop(self, grace: int) -> None:
        """Gives readers `grace` seconds to take what is queued for them."""
        self._uvicorn.config.timeout_graceful_shutdown = grace
        await asyncio.gather(self._grpc.stop(grace), self._uvicorn.shutdown([self._socket]))
