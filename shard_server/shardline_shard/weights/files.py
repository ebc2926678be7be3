"""Named tensors in files. They are memory-mapped, so only the bytes in use are read from disk."""

import mmap
import os
import re
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from shardline_shard.common.errors import LoadError

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES = FLOATS | {
    "I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8,
    "F8_E4M3": torch.uint8,
}  # fmt: skip
_CHUNK_BYTES = 1 << 20  # small enough to stay in the CPU cache from checksum to `inspect`


class FileVersion(NamedTuple):
    """Differs once a file has been written to or replaced."""

    size: int
    modified_ns: int
    # ctime. A writer cannot set it back, but a new owner, mode or hard link also changes it.
    changed_ns: int

    def was_written_since(self, earlier: "FileVersion") -> bool:
        return (self.size, self.modified_ns) != (earlier.size, earlier.modified_ns)


def file_version(file: Path | int) -> FileVersion:
    status = os.stat(file)  # noqa: PTH116 - it may be a descriptor
    return FileVersion(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _changed(file: Path) -> LoadError:
    return LoadError(
        f"{file} has changed or gone since loading began; start again once nothing writes to it"
    )


@dataclass(frozen=True)
class Entry:
    """Where one tensor is in its file."""

    file: Path
    version: FileVersion  # from before the file's header was read
    key: str  # its full name in the file
    shape: tuple[int, ...]
    dtype: str  # as its format spells it
    offset: int
    size: int  # in bytes

    def checksum(
        self, unit: int = 1, inspect: Callable[[memoryview], None] = lambda _: None
    ) -> bytes:
        """The CRC-32 of all its bytes. `inspect` gets each chunk, a multiple of `unit` bytes long.

        CRC-32 is four times as fast as SHA-256, and only has to catch accidental damage.
        """
        buffer, crc = memoryview(bytearray(min(self.size, _CHUNK_BYTES // unit * unit))), 0
        try:
            with self.file.open("rb") as file:
                file.seek(self.offset)
                for start in range(0, self.size, len(buffer) or 1):
                    chunk = buffer[: self.size - start]
                    if file.readinto(chunk) != len(chunk):
                        raise _changed(self.file)
                    crc = zlib.crc32(chunk, crc)
                    inspect(chunk)
        except FileNotFoundError:
            raise _changed(self.file) from None
        except OSError as error:
            raise LoadError(f"cannot read {self.file}: {error.strerror}") from None
        return crc.to_bytes(4, "little")


class TensorFiles:
    """The tensors of one checkpoint, by name, whichever files they are in.

    Names have `prefixes` removed, because some writers add them and some do not. A read raises
    `LoadError` if the tensor may have changed since the headers were read. After `scan`, a file
    that was touched or restored is still accepted if the tensor's checksum matches.
    """

    def __init__(self, path: Path, entries: Iterable[Entry], prefixes: Iterable[str] = ()) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}
        self.names_read: set[str] = set()
        self.checksums: dict[str, bytes] = {}  # filled by `scan`
        # For a tensor, the latest version of its file in which its checksum still matched.
        self._verified_version: dict[str, FileVersion] = {}
        prefixes = tuple(prefixes)
        for entry in entries:
            name = entry.key
            while prefix := next((p for p in prefixes if name.startswith(p)), None):
                name = name.removeprefix(prefix)
            name = re.sub(r"^blocks\.", "layers.", name)  # transformers saves Kimi K2.5's so
            if (other := self.entries.setdefault(name, entry)) is not entry:
                raise LoadError(
                    f"{other.file} and {entry.file} both hold {entry.key}; "
                    "keep only one set of weights in the folder"
                )

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def entry(self, name: str, shape: tuple[int, ...] | None = None) -> Entry:
        if name not in self.entries:
            raise LoadError(f"{self.path} has no tensor {name}; the checkpoint is incomplete")
        entry = self.entries[name]
        if shape is not None and entry.shape != shape:
            raise LoadError(
                f"{entry.file}: {entry.key} has shape {list(entry.shape)}, "
                f"but the config implies {list(shape)}"
            )
        return entry

    def check_unchanged(self) -> None:
        """Raises if a file has changed, as the reads so far could then mix two versions of it."""
        versions = {}
        for file in {entry.file for entry in self.entries.values()}:
            try:
                versions[file] = file_version(file)
            except OSError:
                raise _changed(file) from None
        for name, entry in self.entries.items():
            if versions[entry.file].was_written_since(entry.version):
                raise _changed(entry.file)
            self._check_tensor(name, versions[entry.file])

    def _check_tensor(self, name: str, version: FileVersion) -> None:
        """Raises if the tensor may be different in this version of its file."""
        entry = self.entries[name]
        if version in (entry.version, self._verified_version.get(name)):
            return
        if name in self.checksums:
            if entry.checksum() != self.checksums[name]:
                raise _changed(entry.file)
            self._verified_version[name] = version
        elif version.was_written_since(entry.version):
            raise _changed(entry.file)

    def data(self, name: str) -> Tensor:
        """Maps a tensor's bytes. Each call maps anew, so dropping the result frees its memory."""
        entry = self.entry(name)
        self.names_read.add(name)
        if not entry.size:
            raise LoadError(f"{entry.file}: {entry.key} is empty")
        skipped = entry.offset % mmap.ALLOCATIONGRANULARITY
        try:
            with entry.file.open("rb") as file:
                # Adapters read base weights long after loading, when the file may have been
                # replaced.
                self._check_tensor(name, file_version(file.fileno()))
                area = mmap.mmap(
                    file.fileno(),
                    skipped + entry.size,
                    access=mmap.ACCESS_COPY,
                    offset=entry.offset - skipped,
                )
        except (FileNotFoundError, ValueError):  # mmap's error for a file that has shrunk
            raise _changed(entry.file) from None
        except OSError as error:
            raise LoadError(f"cannot read {entry.file}: {error.strerror}") from None
        return torch.frombuffer(area, dtype=torch.uint8, offset=skipped)

    def read(
        self, name: str, shape: tuple[int, ...], *ranges: range, types: Iterable[str] = FLOATS
    ) -> Tensor:
        """A view of the mapped tensor, cut to `ranges` on its first axes. FP8 comes as uint8."""
        entry = self.entry(name, shape)
        if entry.dtype not in types:
            raise LoadError(f"{entry.file}: {entry.key} is {entry.dtype}, not {' or '.join(types)}")
        tensor = self.data(name).view(_DTYPES[entry.dtype]).view(shape)
        return tensor[tuple(slice(axis.start, axis.stop) for axis in ranges)]
