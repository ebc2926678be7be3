"""The router's two ports."""

import asyncio
import math
import os
import socket
import ssl
from pathlib import Path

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
from shardline_router.api.connection import Connection
from shardline_router.api.grpc.calls import Parsing
from shardline_router.api.grpc.service import GenerationService
from shardline_router.api.options import ApiOptions
from shardline_router.engine import Engine
from shardline_router.errors import StartupError

_SERVICE = generation_pb2.DESCRIPTOR.services_by_name["Generation"].full_name
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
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


def _tls(certificate: Path, key: Path) -> tuple[ssl.SSLContext, grpc.ServerCredentials]:
    try:
        pems = [path.read_bytes().removeprefix(b"\xef\xbb\xbf") for path in (key, certificate)]
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(certificate, key, password="")  # or it would prompt for one
    except OSError as error:
        raise StartupError(
            f"--tls-cert {certificate} and --tls-key {key} must be a PEM certificate and its "
            f"unencrypted key ({error})"
        ) from None
    return context, grpc.ssl_server_credentials([(pems[0], pems[1])])


class Listeners:
    def __init__(self, engine: Engine, options: ApiOptions) -> None:
        host, grpc_port, idle = options.hostname, options.grpc_port, options.idle_seconds
        context, credentials = _tls(*options.tls) if options.tls else (None, None)
        self.scheme = "https" if context else "http"
        self._socket = bind(host, options.port, "--port")
        self.http = Address(*self._socket.getsockname()[:2])
        config = uvicorn.Config(
            application(engine, options), http=Connection, lifespan="off", log_config=None,
            log_level="error", access_log=False, server_header=False, ws="none",
            timeout_keep_alive=math.ceil(idle),
        )  # fmt: skip
        config.load()
        config.ssl = context
        self._uvicorn = uvicorn.Server(config)
        self._uvicorn.lifespan = config.lifespan_class(config)

        bind(host, grpc_port, "--grpc-port").close()  # gRPC would not say why it failed
        limits = [
            ("grpc.max_receive_message_length", options.max_request_bytes),
            ("grpc.max_connection_idle_ms", int(1000 * idle)),
            ("grpc.server_handshake_timeout_ms", int(1000 * idle)),
        ]
        self._grpc = grpc.aio.server(interceptors=[Parsing(idle)], options=_OPTIONS + limits)
        self._health = health.aio.HealthServicer()
        add_GenerationServicer_to_server(GenerationService(engine, options), self._grpc)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        names = [_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        if engine.pool.adapters.options.admin_key:
            add_AdminServicer_to_server(Admin(engine), self._grpc)
            names.append(generation_pb2.DESCRIPTOR.services_by_name["Admin"].full_name)
        reflection.enable_server_reflection(names, self._grpc)
        address = str(Address(self.http.host, grpc_port))
        bound = (
            self._grpc.add_secure_port(address, credentials)
            if credentials
            else self._grpc.add_insecure_port(address)
        )
        self.grpc = Address(self.http.host, bound)

    async def start(self) -> None:
        await self.set_health(ready=False, live=True)
        await self._grpc.start()
        # Not serve(): it takes the signals, and wakes ten times a second when idle.
        await self._uvicorn.startup([self._socket])

    async def set_health(self, ready: bool, live: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name, healthy in (("", ready), (_SERVICE, ready), ("liveness", live)):
            await self._health.set(name, statuses.SERVING if healthy else statuses.NOT_SERVING)

    async def stop(self, grace: int) -> None:
        """Gives readers `grace` seconds to take what is queued for them."""
        self._uvicorn.config.timeout_graceful_shutdown = grace
        await asyncio.gather(self._grpc.stop(grace), self._uvicorn.shutdown([self._socket]))
