"""Forms a new group for each session, so that a restarted shard needs no earlier state."""

import contextlib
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
from shardline_shard.common.extension import cpu_kernels_file
from shardline_shard.distributed.gloo import GlooGroup
from shardline_shard.distributed.group import TensorParallelGroup
from shardline_shard.distributed.nccl import NcclGroup

_STORE_TIMEOUT = timedelta(seconds=60)


class Rendezvous:
    """Lives as long as its shard, and makes the tensor-parallel group of each session.

    The shard reports `host`, `port` and `shared_memory()` to the router, which passes what the
    ranks need to find each other in `Allocate`. Only rank 0 has a port.
    """

    def __init__(self, rank: int, size: int, host: str, shared_folder: Path) -> None:
        """`host` is the address at which other shards reach this one; empty means any."""
        self._rank, self._size, self._folder = rank, size, shared_folder
        self.host, self.port = host, 0
        self._boot_id = _boot_id()
        self._had_folder = os.access(shared_folder, os.W_OK)
        self._server: dist.TCPStore | None = None
        self._lock = threading.Lock()
        if rank == 0 and size > 1:
            self._socket = _reserve_port(host)
            self.port = self._socket.getsockname()[1]

    def shared_memory(self) -> str:
        """An id that two shards have in common only if they can map the same files.

        That holds across containers too. It is empty if this shard cannot use shared memory.
        """
        with contextlib.suppress(OSError):
            if self._had_folder:  # a temp file cleaner may have removed it
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
            status = self._folder.stat()
            if self._boot_id and os.access(self._folder, os.W_OK):
                return f"{self._boot_id}/{status.st_dev}/{status.st_ino}/{os.geteuid()}"
        return ""

    def group(
        self, allocate: pb.Allocate, device: torch.device, deterministic: bool = False
    ) -> TensorParallelGroup:
        """Gives a group of the kind that the router chose. It has not joined yet."""
        if self._size == 1:
            return TensorParallelGroup()
        dtype = getattr(torch, allocate.reduce_dtype)

        def store() -> dist.Store:
            return dist.PrefixStore(allocate.session, self._store(allocate))

        if allocate.nccl:
            return NcclGroup(store, self._rank, self._size, dtype, device, deterministic)
        if allocate.shared_memory:
            from shardline_shard.distributed.shared import SharedMemoryGroup  # needs the C++

            path = self._folder / f"{scratch.PREFIX}{int(allocate.session, 16):032x}"
            try:
                return SharedMemoryGroup(path, self._rank, self._size, dtype)
            except OSError as error:
                raise LoadError(
                    f"cannot make the shards' shared memory in {self._folder}: {error.strerror}; "
                    "free some space there, or choose another --shm-dir"
                ) from None
        return GlooGroup(store, allocate.hosts[self._rank], self._rank, self._size, dtype)

    def _store(self, allocate: pb.Allocate) -> dist.Store:
        if self._rank:
            return dist.TCPStore(allocate.hosts[0], allocate.port, timeout=_STORE_TIMEOUT)
        with self._lock:
            self._server = self._server or dist.TCPStore(
                allocate.hosts[0],
                self.port,
                is_master=True,
                timeout=_STORE_TIMEOUT,
                wait_for_workers=False,
                master_listen_fd=os.dup(self._socket.fileno()),
            )
        # Rank 0 also connects as a client. A wait left over from a lost session would block the
        # server's built-in client.
        return dist.TCPStore(allocate.hosts[0], self.port, timeout=_STORE_TIMEOUT)


def gpu_id(device: torch.device) -> str:
    """NCCL refuses two ranks on one GPU, unless NCCL_HOSTID puts them on different hosts."""
    if device.type != "cuda":
        return ""
    return f"{os.environ.get('NCCL_HOSTID', '')}/{torch.cuda.get_device_properties(device).uuid}"


def _reserve_port(host: str) -> socket.socket:
    """Binds a port for gloo's or NCCL's TCPStore. Nothing listens on it until a group needs it."""
    try:
        dual_stack = not host and socket.has_dualstack_ipv6()
        reserved = socket.socket(socket.AF_INET6 if dual_stack or ":" in host else socket.AF_INET)
        if dual_stack:
            reserved.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        reserved.bind((host, 0))
    except OSError as error:
        raise LoadError(
            f"--collective-host {host} is not this machine's address: {error}"
        ) from None
    return reserved


def _boot_id() -> str:
    """Identifies this host. Empty if unknown, or if the C++ for shared memory is not built."""
    if cpu_kernels_file():
        with contextlib.suppress(OSError):
            return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""
