"""A shard's tiers, with their buffers and threads. They are made once, and outlive sessions."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from shardline_shard.common import machine
from shardline_shard.common.errors import LoadError
from shardline_shard.models.loaded import Model
from shardline_shard.offload import identity
from shardline_shard.offload.copier import Copier, CpuCopier, CudaCopier
from shardline_shard.offload.disk import DiskTier
from shardline_shard.offload.folder import Folder
from shardline_shard.offload.host import HostTier, stored_bytes
from shardline_shard.offload.speed import Speed
from shardline_shard.ops.interface import BLOCK_SIZE

_DISK_READERS = 4  # a disk is fast only with several reads in flight
# A restore goes in batches of this size. On a GPU each costs a kernel launch for every layer.
_BATCH_BYTES = {"cpu": 4 << 20, "cuda": 32 << 20}
_MIN_STAGING_BYTES, _MAX_STAGING_BYTES = 64 << 20, 1 << 30
_MAX_GATHER_BYTES = 256 << 20
_FLUSH_SECONDS = 3.0


@dataclass(frozen=True)
class OffloadSettings:
    host_bytes: int
    folder: Path | None
    disk_bytes: int

    @classmethod
    def of(cls, host_gb: float, folder: Path | None, disk_gb: float) -> "OffloadSettings | None":
        """None if there is neither tier."""
        host_bytes, disk_bytes = int(host_gb * 1e9), int(disk_gb * 1e9) if folder else 0
        folder = folder.expanduser().absolute() if folder and disk_bytes else None
        return cls(host_bytes, folder, disk_bytes) if host_bytes or disk_bytes else None

    def check(self, shards_on_host: int = 1) -> None:
        """Refuses what cannot work. A disk that is full or read-only may recover, so it passes."""
        if self.host_bytes > (free := machine.free_memory()) // shards_on_host:
            each = f" for each of {shards_on_host} shards" if shards_on_host > 1 else ""
            raise LoadError(
                f"--kv-offload-gb asks for {self.host_bytes / 1e9:g} GB of memory{each}, and "
                f"{free / 1e9:.1f} GB is free; lower it, or use --kv-offload-dir"
            )
        if self.folder and os.path.isfile(self.folder):  # noqa: PTH113 - Path's may raise
            raise LoadError(f"--kv-offload-dir must be a folder, and {self.folder} is a file")


class Tiers:
    def __init__(
        self, settings: OffloadSettings, model: Model, path: Path, step_tokens: int
    ) -> None:
        """It takes all its memory at once, so the KV cache is sized from what is left."""
        settings.check()  # again, now that the weights have taken theirs
        self.host_bytes, self.disk_bytes = settings.host_bytes, settings.disk_bytes
        self.identity = identity.of_process(model, path)
        layout, device = model.layout, model.decoder.ops.device
        page_bytes = stored_bytes(layout.kv_block_bytes)
        largest = -(-stored_bytes(layout.state_block_bytes) // page_bytes) * page_bytes
        step_bytes = -(-step_tokens // BLOCK_SIZE) * len(layout.windows) * page_bytes
        self.batch_bytes = max(_BATCH_BYTES[device.type], largest)

        staging_bytes = read_bytes = 0
        if settings.folder:
            staging_bytes = min(max(_MIN_STAGING_BYTES, 2 * step_bytes), _MAX_STAGING_BYTES)
            staging_bytes += 2 * largest
            read_bytes = _DISK_READERS * self.batch_bytes
        on_gpu = device.type == "cuda"
        self.host = HostTier(
            layout.kv_block_bytes, self.host_bytes, staging_bytes, read_bytes, pinned=on_gpu
        )
        self.disk = None
        if settings.folder:
            # A slow disk must not hold all of the host tier.
            max_queued_bytes = max(staging_bytes, self.host_bytes // 2)
            folder = Folder(settings.folder, self.disk_bytes)
            self.disk = DiskTier(folder, self.host, max_queued_bytes)
        self.copier: Copier = CpuCopier(self.host)
        if on_gpu:
            gather_bytes = min(step_bytes, _MAX_GATHER_BYTES) + largest
            self.copier = CudaCopier(self.host, device, gather_bytes, self.batch_bytes)
        # Apart, so that a restore from memory never waits for the disk.
        self.host_readers = ThreadPoolExecutor(2)
        self.disk_readers = ThreadPoolExecutor(_DISK_READERS)
        self.host_speed, self.disk_speed = Speed(10e9 if on_gpu else 2e9), Speed(0.5e9)

    def flush(self) -> None:
        """Waits a few seconds at most for the writes that are queued."""
        if self.disk:
            written = threading.Event()
            self.disk.after_writes(written.set)
            written.wait(_FLUSH_SECONDS)
