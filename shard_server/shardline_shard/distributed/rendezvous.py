"""Forms a new group for each session, so a restarted shard needs nothing of the last one."""

import contextlib
import importlib.util
import os
import socket
import threading
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from shardline_proto import scratch
from shardline_proto import shard_pb2 as pb
from shardline_shard.common.errors import LoadError
from shardline_shard.distributed.gloo import GlooGroup
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.distributed.nccl import NcclGroup

_STORE_TIMEOUT = timedelta(seconds=60)


class Rendezvous:
    def __init__(self, rank: int, size: int, host: str, shared_folder: Path) -> None:
        """`host` is this shard's address for the others; empty for any."""
        self._rank, self._size, self._folder = rank, size, shared_folder
        self.host, self.port = host, 0
        self._boot_id = _boot_id()
        self._had_folder = os.access(shared_folder, os.W_OK)
        self._server: dist.TCPStore | None = None
        self._lock = threading.Lock()
        if rank == 0 and size > 1:
            self._socket = _reserve(host)
            self.port = self._socket.getsockname()[1]

    def shared_memory(self) -> str:
        """Equal in two processes, in any containers, only if they can map each other's files."""
        with contextlib.suppress(OSError):
            if self._had_folder:  # a cleaner may have removed it since
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
            found = self._folder.stat()
            if self._boot_id and os.access(self._folder, os.W_OK):
                return f"{self._boot_id}/{found.st_dev}/{found.st_ino}/{os.geteuid()}"
        return ""

    def group(self, plan: pb.Allocate, device: torch.device) -> TensorParallelGroup:
        if self._size == 1:
            return TensorParallelGroup()
        dtype = getattr(torch, plan.reduce_dtype)

        def store() -> dist.Store:
            return dist.PrefixStore(plan.session, self._store(plan))

        if device.type == "cuda":
            return NcclGroup(store, self._rank, self._size, dtype)
        if plan.shared_memory:
            from shardline_shard.distributed.shared import SharedMemoryGroup  # needs the C++

            path = self._folder / f"{scratch.PREFIX}{int(plan.session, 16):032x}"
            try:
                return SharedMemoryGroup(path, self._rank, self._size, dtype)
            except OSError as error:
                raise LoadError(
                    f"cannot make the shards' shared memory in {self._folder}: {error.strerror}; "
                    "free some space there, or choose another --shm-dir"
                ) from None
        return GlooGroup(store, plan.hosts[self._rank], self._rank, self._size, dtype)

    def _store(self, plan: pb.Allocate) -> dist.Store:
        if self._rank:
            return dist.TCPStore(plan.hosts[0], plan.port, timeout=_STORE_TIMEOUT)
        with self._lock:
            self._server = self._server or dist.TCPStore(
                plan.hosts[0],
                self.port,
                is_master=True,
                timeout=_STORE_TIMEOUT,
                wait_for_workers=False,
                master_listen_fd=os.dup(self._socket.fileno()),
            )
        # A client of its own, as a wait left over from a lost session would block the server's.
        return dist.TCPStore(plan.hosts[0], self.port, timeout=_STORE_TIMEOUT)


def _reserve(host: str) -> socket.socket:
    """A port for gloo's or NCCL's meeting point. Nothing listens there unless one is needed."""
    try:
        both = not host and socket.has_dualstack_ipv6()
        reserved = socket.socket(socket.AF_INET6 if both or ":" in host else socket.AF_INET)
        if both:
            reserved.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        reserved.bind((host, 0))
    except OSError as error:
        raise LoadError(
            f"--collective-host {host} is not this machine's address: {error}"
        ) from None
    return reserved


def _boot_id() -> str:
    """Names this host. Empty if it is unknown, or the C++ that shares memory is not built."""
    if importlib.util.find_spec("shardline_shard.ops.cpu._kernels"):
        with contextlib.suppress(OSError):
            return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""
