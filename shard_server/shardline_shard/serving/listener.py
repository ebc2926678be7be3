"""The shard's listening socket, which it creates again if a temp-file cleaner removes it."""

import logging
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from shardline_proto.link import CHANNEL_OPTIONS, KEEPALIVE_OPTIONS, MAX_ROUTERS, Address, Tls
from shardline_proto.scratch import HeldFolder
from shardline_proto.shard_pb2_grpc import add_ShardServicer_to_server
from shardline_shard.common.errors import LoadError
from shardline_shard.serving.service import ShardService

_OPTIONS = [
    *CHANNEL_OPTIONS,
    *KEEPALIVE_OPTIONS,
    ("grpc.so_reuseport", 0),
    ("grpc.http2.max_ping_strikes", 0),  # Routers ping too.
]
# Each open call takes a thread: every router's Attend, and up to 32 of AwaitRestore. Heartbeats
# must still find one. Threads start only when they are needed.
_THREADS = MAX_ROUTERS + 48

log = logging.getLogger(__name__)


class Listener:
    def __init__(self, address: Address, tls: Tls | None) -> None:
        """Checks the address at once, so that a wrong one does not cost a whole load."""
        self._address, self._tls = address, tls
        self._folder = HeldFolder(Path(address.host).parent) if address.port is None else None
        self._servers: list[grpc.Server] = []
        self._socket_inode: int | None = None
        self._check_free()

    def listen(self, service: ShardService) -> None:
        self._check_free()
        server = grpc.server(ThreadPoolExecutor(_THREADS), options=_OPTIONS)
        add_ShardServicer_to_server(service, server)
        mask = os.umask(0o077)  # a Unix socket is for this user alone
        try:
            if (tls := self._tls) and self._address.port is not None:
                pairs = [(tls.key, tls.certificate)]
                server.add_secure_port(
                    str(self._address), grpc.ssl_server_credentials(pairs, tls.authority, True)
                )
            else:
                server.add_insecure_port(str(self._address))
        except RuntimeError:
            raise LoadError(
                f"cannot listen on {self._address}; check --listen and any TLS files"
            ) from None
        finally:
            os.umask(mask)
        server.start()
        self._servers.append(server)
        self._socket_inode = self._inode()

    def restore(self, service: ShardService) -> None:
        """Listens again if the Unix socket is gone."""
        if self._folder is None or (self._socket_inode and self._socket_inode == self._inode()):
            return
        log.warning("the socket %s was removed; listening there again", self._address.host)
        self._check_free()
        # Old servers must stop before the new socket exists, as gRPC removes whatever is at their
        # path when they do. During a session they stay, because the router's connection works.
        if not service.has_session:
            while self._servers:
                self._servers.pop().stop(None).wait()
        self.listen(service)

    def _inode(self) -> int | None:
        try:
            return Path(self._address.host).stat().st_ino
        except OSError:
            return None

    def _check_free(self) -> None:
        """Without this check, gRPC would silently take over the Unix socket of another shard."""
        address = self._address
        try:
            if self._folder is None:
                family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
                socket.create_server((address.host, address.port), family=family).close()
                return
            self._folder.ensure()
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(address.host) == 0:
                    raise OSError(0, "another shard is there")
            if not os.access(self._folder.path, os.W_OK):
                raise OSError(0, "its folder is not writable")
        except OSError as error:
            reason = error.strerror or error
            raise LoadError(
                f"cannot listen on {address}: {reason}; choose another with --listen"
            ) from None
