"""The metadata and the tensors of a GGUF file, whole or split."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from shardline_proto import gguf_header
from shardline_shard.errors import LoadError
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import FLOATS, Entry, TensorFiles
from shardline_shard.weights.gguf.blocks import BLOCK_TYPES

_FLOATS = {0: "F32", 1: "F16", 30: "BF16"}
_OTHERS = {
    16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S",
    22: "IQ2_S", 23: "IQ4_XS", 29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4",
}  # fmt: skip


def read_metadata(path: Path) -> Config:
    return Config(_header(path).metadata, str(path))


def open_gguf(path: Path) -> tuple[Config, TensorFiles]:
    first = _header(path)
    metadata = Config(first.metadata, str(path))
    entries = list(_entries(path, first))
    if (count := metadata.get("split.count", 0)) > 1:
        named = re.fullmatch(rf"(.*)-00001(-of-{count:05}\.gguf)", path.name, re.IGNORECASE)
        if not named:
            raise metadata.error(
                f"it is one of {count} parts; give the first, NAME-00001-of-{count:05}.gguf"
            )
        for number in range(2, count + 1):
            part = path.with_name(f"{named[1]}-{number:05}{named[2]}")
            entries += _entries(part, _header(part))
    return metadata, TensorFiles(path, entries)


def _header(path: Path) -> gguf_header.Header:
    try:
        return gguf_header.read(path)
    except gguf_header.GgufError as error:
        raise LoadError(str(error)) from None


def _entries(path: Path, header: gguf_header.Header) -> Iterator[Entry]:
    length = path.stat().st_size
    for name, shape, kind, offset in header.tensors:
        if kind in _FLOATS:
            dtype, size = _FLOATS[kind], math.prod(shape) * FLOATS[_FLOATS[kind]].itemsize
        elif (block := BLOCK_TYPES.get(kind)) and shape[-1] % block.values == 0:
            dtype, size = block.name, math.prod(shape) // block.values * block.size
        else:
            known = ", ".join([*_FLOATS.values(), *(b.name for b in BLOCK_TYPES.values())])
            raise LoadError(
                f"{path}: {name} is of type {_OTHERS.get(kind, kind)}, which is not supported; "
                f"choose a file that has only {known}"
            )
        if offset + size > length:
            raise LoadError(f"{path} is cut off; download it again")
        yield Entry(path, name, shape, dtype, offset, size)
