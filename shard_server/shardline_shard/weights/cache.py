"""Keeps weights that were quantized while loading on disk, for the next start.

An entry is a folder for one shard of one model, with a checksummed file for each matrix. Whatever
goes wrong here only costs time: the matrix is quantized again.
"""

import contextlib
import hashlib
import logging
import os
import re
import shutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import safetensors.torch
from torch import Tensor

from shardline_shard.common.extension import digest_of_code

Tensors: TypeAlias = dict[str, Tensor]

_ENTRY_NAME = re.compile(r"[0-9a-f]{32}-(\d+)")  # a key, and the bytes that the entry may take

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CacheSettings:
    folder: Path
    max_bytes: int

    @classmethod
    def of(cls, folder: Path | None, gigabytes: float) -> "CacheSettings | None":
        """None if the cache is turned off."""
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        folder = folder or Path(caches, "shardline/weights")
        return cls(folder, int(gigabytes * 1e9)) if gigabytes > 0 else None


class WeightCache:
    def __init__(
        self, settings: CacheSettings, identity: str, size: int, check_source: Callable[[], None]
    ) -> None:
        """`identity` is all that decides the weights, and `size` is a bound on their bytes.

        `check_source` raises if the checkpoint is no longer the one that `identity` describes.
        """
        self._check_source = check_source
        key = hashlib.sha256(identity.encode() + digest_of_code()).hexdigest()[:32]
        self._folder, self._bytes_left = settings.folder / f"{key}-{size}", size
        try:
            self._make_room(settings, size)
        except OSError as error:
            self._stop_writing(error.strerror or str(error))

    def get(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        file = self._folder / hashlib.sha256(name.encode()).hexdigest()[:32]
        seed = zlib.crc32(f"{self._folder.name}/{name}".encode())
        with contextlib.suppress(OSError), file.open("rb") as stream:
            checksum, data = stream.read(4), stream.read()
            if data and checksum == zlib.crc32(data, seed).to_bytes(4):
                self._bytes_left -= 4 + len(data)
                return safetensors.torch.load(data)
        tensors = compute()
        if self._bytes_left > 0:
            self._check_source()
            data = safetensors.torch.save({key: x.contiguous() for key, x in tensors.items()})
            self._write(file, zlib.crc32(data, seed).to_bytes(4), data)
        return tensors

    def _write(self, file: Path, checksum: bytes, data: bytes) -> None:
        """Not atomically: a reader of half a file sees a wrong checksum, and another writer has the
        same bytes."""
        self._bytes_left -= len(checksum) + len(data)
        if self._bytes_left < 0:
            return
        try:
            with file.open("wb") as stream:
                stream.writelines([checksum, data])
        except OSError as error:
            self._stop_writing(error.strerror or str(error))
            with contextlib.suppress(OSError):
                file.unlink()

    def _make_room(self, settings: CacheSettings, size: int) -> None:
        """Removes the entries that were used longest ago, until the rest and this one fit."""
        if size > settings.max_bytes:
            raise OSError(f"it needs --weight-cache-gb {size / 1e9:.3g}")
        settings.folder.mkdir(0o700, parents=True, exist_ok=True)
        others = [
            (path.stat().st_mtime, int(found[1]), path)
            for path in settings.folder.iterdir()
            if (found := _ENTRY_NAME.fullmatch(path.name)) and path != self._folder
        ]
        total = size
        for _, other_size, path in sorted(others, reverse=True):
            if (total := total + other_size) > settings.max_bytes:
                shutil.rmtree(path, ignore_errors=True)
        if not self._folder.exists() and shutil.disk_usage(settings.folder).free < 2 * size:
            raise OSError("the disk is nearly full")
        self._folder.mkdir(0o700, exist_ok=True)
        os.utime(self._folder)

    def _stop_writing(self, reason: str) -> None:
        log.warning("quantized weights are not being saved in %s: %s", self._folder.parent, reason)
        self._bytes_left = 0
