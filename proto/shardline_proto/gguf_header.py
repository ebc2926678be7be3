"""The header of a GGUF file, which the router reads for its tokenizer and a shard for its weights.

The gguf package's own reader needs numpy, and takes seconds for a large vocabulary.
"""

import hashlib
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from shardline_proto.checkpoint_files import MAX_VOCAB_SIZE, why_unreadable

MAX_HEADER_BYTES = 1 << 28
_MAGIC = b"GGUF"
_MAX_ITEMS = 2 * MAX_VOCAB_SIZE  # in all arrays together
_MAX_ENTRIES = 1 << 20  # keys, or tensors
_MAX_RANK = 4
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9


class GgufError(Exception):
    pass


class CutOffError(GgufError):
    """The data ends before the header does."""


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in torch's order
    type: int
    offset: int  # from the start of the file


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[TensorInfo]


def is_gguf(path: Path) -> bool:
    """Checks the magic bytes, as the name may be anything: Ollama names files by their hash."""
    if why_unreadable(path):
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def read(path: Path) -> Header:
    if reason := why_unreadable(path):
        raise GgufError(reason)
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return parse(data, str(path))
    except OSError as error:
        raise GgufError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:  # an empty file cannot be mapped
        return parse(b"", str(path))


def parse(data: bytes | mmap.mmap, source: str) -> Header:
    """Parses `data`, the start of a file. `source` names that file in error messages."""
    try:
        return _Reader(data, source).header()
    except struct.error:
        raise CutOffError(f"{source} is cut off; download it again") from None
    except (ValueError, KeyError, RecursionError):
        raise GgufError(
            f"{source} is damaged or is not a little-endian GGUF file of version 2 or 3; "
            "download it again"
        ) from None


def tokenizer_digest(metadata: dict[str, Any]) -> str:
    return hashlib.sha256(repr(metadata.get("tokenizer.ggml.tokens")).encode()).hexdigest()


class _Reader:
    def __init__(self, data: bytes | mmap.mmap, source: str) -> None:
        self._data, self._source, self._offset = data, source, 0
        self._key = ""  # the key whose value is being read, for error messages
        self._items = 0

    def header(self) -> Header:
        magic, version, tensor_count, key_count = self._unpack("4sIQQ")
        if magic != _MAGIC or version not in (2, 3) or max(tensor_count, key_count) > _MAX_ENTRIES:
            raise ValueError
        metadata = {}
        for _ in range(key_count):
            self._key = self._string()
            metadata[self._key] = self._value(*self._unpack("I"))
            self._key = ""
        listed = []
        for _ in range(tensor_count):
            name, (rank,) = self._string(), self._unpack("I")
            if not 0 < rank <= _MAX_RANK:
                raise ValueError
            *shape, kind, offset = self._unpack(f"{rank}QIQ")
            if not all(shape):
                raise ValueError
            listed.append(TensorInfo(name, tuple(reversed(shape)), kind, offset))
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or not 0 < alignment <= 1 << 24:
            raise GgufError(f"{self._source}: `general.alignment` must be from 1 to {1 << 24:,}")
        start = self._offset + -self._offset % alignment
        return Header(metadata, [t._replace(offset=start + t.offset) for t in listed])

    def _too_long(self) -> GgufError:
        what = f"`{self._key[:100]}`" if self._key else "a name"
        return GgufError(f"{self._source}: {what} is too long for a GGUF header; download it again")

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._offset)
        self._offset += struct.calcsize(f"<{layout}")
        return values

    def _string(self) -> str:
        start = self._offset + 8
        self._offset = start + struct.unpack_from("<Q", self._data, self._offset)[0]
        if self._offset > MAX_HEADER_BYTES:
            raise self._too_long()
        if self._offset > len(self._data):
            raise struct.error
        return self._data[start : self._offset].decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._unpack(_NUMBERS[kind])[0]
        kind, count = self._unpack("IQ")
        self._items += count
        if self._items > _MAX_ITEMS:
            raise self._too_long()
        if kind in _NUMBERS:
            return list(self._unpack(f"{count}{_NUMBERS[kind]}"))
        return [self._value(kind) for _ in range(count)]
