"""The metadata and the tensors of a GGUF file, whole or split."""

import math
from collections.abc import Iterator
from pathlib import Path

from shardline_proto import gguf_header
from shardline_proto.checkpoint_files import gguf_parts, why_unreadable
from shardline_shard.common.errors import LoadError
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import FLOATS, Entry, FileVersion, TensorFiles, file_version
from shardline_shard.weights.gguf.blocks import BLOCK_TYPES

# Both by ggml's type number. The second only serves to name a type in an error.
_FLOATS = {0: "F32", 1: "F16", 30: "BF16"}
_UNSUPPORTED_TYPES = {
    16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S",
    22: "IQ2_S", 29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 40: "NVFP4",
}  # fmt: skip


def read_metadata(path: Path) -> Config:
    return Config(_header(path)[0].metadata, str(path))


def open_gguf(path: Path, headers_only: bool = False) -> tuple[Config, TensorFiles]:
    """With `headers_only`, the files may end where their tensors would begin."""
    first, version = _header(path)
    metadata = Config(first.metadata, str(path))
    entries = list(_entries(path, first, version))
    if (count := metadata.get("split.count", 0)) > 1:
        if len(names := gguf_parts(path.name)) != count:
            raise metadata.error(
                f"`split.count` says that it is one of {count} parts; give the first, "
                f"NAME-00001-of-{count:05}.gguf"
            )
        for part in map(path.with_name, names[1:]):
            entries += _entries(part, *_header(part))
    for entry in () if headers_only else entries:
        if entry.offset + entry.size > entry.version.size:
            raise LoadError(f"{entry.file} is cut off; download it again")
    return metadata, TensorFiles(path, entries)


def _header(path: Path) -> tuple[gguf_header.Header, FileVersion]:
    if reason := why_unreadable(path):
        raise LoadError(reason)
    try:
        version = file_version(path)
        return gguf_header.read(path), version
    except (gguf_header.GgufError, OSError) as error:
        raise LoadError(str(error)) from None


def _entries(path: Path, header: gguf_header.Header, version: FileVersion) -> Iterator[Entry]:
    for name, shape, kind, offset in header.tensors:
        if kind in _FLOATS:
            dtype, size = _FLOATS[kind], math.prod(shape) * FLOATS[_FLOATS[kind]].itemsize
        elif (block := BLOCK_TYPES.get(kind)) and shape[-1] % block.values == 0:
            dtype, size = block.name, math.prod(shape) // block.values * block.size
        else:
            supported = ", ".join([*_FLOATS.values(), *(b.name for b in BLOCK_TYPES.values())])
            raise LoadError(
                f"{path}: {name} is of type {_UNSUPPORTED_TYPES.get(kind, kind)}, "
                f"which is not supported; choose a file that has only {supported}"
            )
        yield Entry(path, version, name, shape, dtype, offset, size)
