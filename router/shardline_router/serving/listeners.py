"""Opens the router's HTTP and gRPC ports, and attaches the APIs to them."""

import asyncio
import logging
import os
import socket
import ssl
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shardline_proto import generation_pb2
from shardline_proto.link import Address
from shardline_router.api.app import application
from shardline_router.api.auth import Keys
from shardline_router.api.grpc.admin import AdminService
from shardline_router.api.grpc.dispatch import Dispatcher
from shardline_router.api.grpc.read_limiter import KeylessServiceLimiter
from shardline_router.api.grpc.service import GenerationService
from shardline_router.api.http.server import HttpServer
from shardline_router.api.options import ApiOptions
from shardline_router.core.errors import StartupError
from shardline_router.engine.models import Models
from shardline_router.runtime.open_files import raise_open_file_limit

_SERVICE = generation_pb2.DESCRIPTOR.services_by_name["Generation"].full_name
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Otherwise a second server would silently share the port.
    ("grpc.max_send_message_length", -1),
    # Clients and proxies may ping as often as they like, to keep a silent call open.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    # Bandwidth probing would let every stream buffer more data before its API key is checked.
    ("grpc.http2.bdp_probe", 0),
]
_OTHER_FILES = 128  # file descriptors kept for shards, adapters, grammar processes and traces
_MIN_CONNECTIONS = 16

log = logging.getLogger(__name__)


def _connections_within_file_limit(wanted: int) -> int:
    """Raises the soft limit on open files, and returns the connection limit for each port."""
    files = raise_open_file_limit()
    possible = max(_MIN_CONNECTIONS, (files - _OTHER_FILES) // 2)
    if possible < wanted:
        log.warning(
            "the limit of %d open files allows %d connections on each port, not the %d of "
            "--max-connections; raise it with `ulimit -n`",
            files, possible, wanted,
        )  # fmt: skip
    return min(wanted, possible)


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
        context.load_cert_chain(certificate, key, password="")  # None would prompt for it.
    except OSError as error:
        raise StartupError(
            f"--tls-cert {certificate} and --tls-key {key} must be a PEM certificate and its "
            f"unencrypted key ({error})"
        ) from None
    return context, grpc.ssl_server_credentials([(pems[0], pems[1])])


class Listeners:
    def __init__(self, models: Models, options: ApiOptions) -> None:
        self._models = models
        self._health_names: set[str] = set()  # of the models that are or were loaded
        host, grpc_port, idle = options.hostname, options.grpc_port, options.idle_seconds
        context, credentials = _tls(*options.tls) if options.tls else (None, None)
        self.scheme = "https" if context else "http"
        connections = _connections_within_file_limit(options.max_connections)
        self._keys = keys = Keys(options)
        keys.watch_names(models.telemetry.usage.set_names)
        listener = bind(host, options.port, "--port")
        self.http = Address(*listener.getsockname()[:2])
        app = application(models, options, keys)
        self._http = HttpServer(app, listener, context, idle, connections)

        bind(host, grpc_port, "--grpc-port").close()  # gRPC's own bind error gives no cause.
        limits = [
            ("grpc.max_receive_message_length", options.max_request_bytes),
            ("grpc.max_connection_idle_ms", int(1000 * idle)),
            ("grpc.server_handshake_timeout_ms", int(1000 * idle)),
            ("grpc.max_allowed_incoming_connections", connections),
        ]
        interceptors = [KeylessServiceLimiter(options.max_connections // 2, idle)]
        self._grpc = grpc.aio.server(interceptors=interceptors, options=_OPTIONS + limits)
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        rpcs = GenerationService(models, options).rpcs()
        names = [_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        if options.admin_key:
            rpcs += AdminService(models).rpcs()
            names.append(generation_pb2.DESCRIPTOR.services_by_name["Admin"].full_name)
        dispatcher = Dispatcher(models, options, keys)
        self._grpc.add_generic_rpc_handlers(dispatcher.handlers(rpcs))
        reflection.enable_server_reflection(names, self._grpc)
        address = str(Address(self.http.host, grpc_port))
        bound = (
            self._grpc.add_secure_port(address, credentials)
            if credentials
            else self._grpc.add_insecure_port(address)
        )
        self.grpc, dispatcher.stalled.port = Address(self.http.host, bound), bound

    async def start(self) -> None:
        await self.set_health(ready=False, live=True)
        await self._grpc.start()
        self._http.start()
        self._following_keys = asyncio.create_task(self._keys.follow_file())

    async def set_health(self, ready: bool, live: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        models = {f"model/{engine.model_id}": not engine.unready for engine in self._models}
        self._health_names |= models.keys()
        states = dict.fromkeys(self._health_names, False) | models
        for name, healthy in (states | {"": ready, _SERVICE: ready, "liveness": live}).items():
            await self._health.set(name, statuses.SERVING if healthy else statuses.NOT_SERVING)

    async def stop(self, flush_seconds: float, http_seconds: float) -> None:
        """Closes both ports, after giving clients time to read what is buffered for them.

        gRPC gets only `flush_seconds`, because it also waits for health watches, which never end.
        """
        self._following_keys.cancel()
        await asyncio.gather(self._grpc.stop(flush_seconds), self._http.stop(http_seconds))

    async def drop_grpc_calls(self) -> None:
        """Ends them as a crash would, so that their clients wait for a restart and resume."""
        await self._grpc.stop(None)
