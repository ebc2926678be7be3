"""The header of a GGUF file, which the router reads for its tokenizer and a shard for its weights.

The gguf package's own reader needs numpy, and seconds for a large vocabulary.
"""

import hashlib
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9


class GgufError(Exception):
    pass


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in torch's order
    type: int
    offset: int  # from the start of the file


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[TensorInfo]


def read(path: Path) -> Header:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Reader(data).header()
    except OSError as error:
        raise GgufError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError, struct.error):
        raise GgufError(
            f"{path} is cut off or is not a little-endian GGUF file of version 2 or 3; "
            "download it again"
        ) from None


def tokenizer_digest(metadata: dict[str, Any]) -> str:
    return hashlib.sha256(repr(metadata.get("tokenizer.ggml.tokens")).encode()).hexdigest()


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._at = data, 0

    def header(self) -> Header:
        magic, version, tensor_count, key_count = self._unpack("4sIQQ")
        if magic != b"GGUF" or version not in (2, 3):
            raise ValueError
        metadata = {self._string(): self._value(*self._unpack("I")) for _ in range(key_count)}
        listed = []
        for _ in range(tensor_count):
            name, (rank,) = self._string(), self._unpack("I")
            *shape, kind, offset = self._unpack(f"{rank}QIQ")
            if not shape or not all(shape):
                raise ValueError
            listed.append(TensorInfo(name, tuple(reversed(shape)), kind, offset))
        start = self._at + -self._at % max(1, int(metadata.get("general.alignment", 32)))
        return Header(metadata, [t._replace(offset=start + t.offset) for t in listed])

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values

    def _string(self) -> str:
        start = self._at + 8
        self._at = start + struct.unpack_from("<Q", self._data, self._at)[0]
        if self._at > len(self._data):
            raise ValueError
        return self._data[start : self._at].decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._unpack(_NUMBERS[kind])[0]
        kind, count = self._unpack("IQ")
        if kind in _NUMBERS:
            return list(self._unpack(f"{count}{_NUMBERS[kind]}"))
        return [self._value(kind) for _ in range(count)]
