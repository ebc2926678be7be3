"""Named tensors in files, read by mapping them: only what is touched leaves the disk."""

import hashlib
import mmap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from shardline_shard.errors import LoadError

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES = FLOATS | {
    "I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8,
    "F8_E4M3": torch.uint8,
}  # fmt: skip


@dataclass(frozen=True)
class Entry:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str  # as its format spells it
    offset: int
    size: int  # in bytes

    def data(self) -> Tensor:
        """Mapped anew each time, so that its pages leave this process with the tensor."""
        skipped = self.offset % mmap.ALLOCATIONGRANULARITY
        with self.file.open("rb") as file:
            area = mmap.mmap(
                file.fileno(),
                skipped + self.size,
                access=mmap.ACCESS_COPY,
                offset=self.offset - skipped,
            )
        return torch.frombuffer(area, dtype=torch.uint8, offset=skipped)


class TensorFiles:
    """Names are given without `prefixes`, which some writers put before them and some do not."""

    def __init__(self, path: Path, entries: Iterable[Entry], prefixes: Iterable[str] = ()) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}
        prefixes = tuple(prefixes)
        for entry in entries:
            name = entry.key
            while prefix := next((p for p in prefixes if name.startswith(p)), None):
                name = name.removeprefix(prefix)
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

    def digest(self) -> bytes:
        """Covers every tensor's name, shape and type, and 4 KiB from its start, middle and end."""
        digest = hashlib.sha256()
        for name, entry in sorted(self.entries.items()):
            digest.update(f"{name}{entry.shape}{entry.dtype}".encode())
            with entry.file.open("rb", buffering=0) as file:
                for start in (0, entry.size // 2, max(0, entry.size - 4096)):
                    file.seek(entry.offset + start)
                    digest.update(file.read(min(4096, entry.size - start)))
        return digest.digest()

    def read(
        self, name: str, shape: tuple[int, ...], *parts: range, types: Iterable[str] = FLOATS
    ) -> Tensor:
        """Part of a tensor, as a view of its file. FP8 comes as bytes."""
        entry = self.entry(name, shape)
        if entry.dtype not in types:
            raise LoadError(f"{entry.file}: {entry.key} is {entry.dtype}, not {' or '.join(types)}")
        tensor = entry.data().view(_DTYPES[entry.dtype]).view(shape)
        return tensor[tuple(slice(part.start, part.stop) for part in parts)]
