"""Reads every byte of the weights once, to fingerprint them and to find NaN and infinity.

Every rank scans all tensors, so the ranks agree on the result without communicating.
"""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from shardline_shard.common.errors import LoadError
from shardline_shard.weights.files import Entry, TensorFiles
from shardline_shard.weights.gguf.blocks import BLOCK_TYPES, BlockType

# For each type, the bytes in a number and the lowest bit pattern that is infinite or NaN. Comparing
# patterns as integers is several times faster than converting to floats.
_NOT_FINITE = {
    "F32": (4, 0x7F800000),
    "F16": (2, 0x7C00),
    "BF16": (2, 0x7F80),
    "F8_E4M3": (1, 0x7F),
}
_BLOCK_TYPES_BY_NAME = {block.name: block for block in BLOCK_TYPES.values()}
_MXFP4_NAN = 255


def scan(files: TensorFiles, threads: int) -> bytes:
    """Gives a digest of all tensors. Raises if one that the model has read is not finite."""

    def checksum(name: str) -> bytes:
        entry = files.entries[name]
        is_finite = _finite_test(entry) if name in files.names_read else None

        def inspect(chunk: memoryview) -> None:
            if is_finite and not is_finite(np.frombuffer(chunk, np.uint8)):
                files.check_unchanged()
                raise LoadError(
                    f"{entry.file}: {entry.key} has values that are not finite (NaN or infinity); "
                    "download the model again, or repeat the conversion that wrote it"
                )

        block = _BLOCK_TYPES_BY_NAME.get(entry.dtype)
        return entry.checksum(block.size if block else 4, inspect)

    # Reading in file order helps read-ahead, and lets a host's shards share the OS page cache.
    names = sorted(files.entries, key=lambda n: (files.entries[n].file, files.entries[n].offset))
    with ThreadPoolExecutor(threads) as pool:
        files.checksums = dict(zip(names, pool.map(checksum, names), strict=True))
    digest = hashlib.sha256()
    for name, entry in sorted(files.entries.items()):
        digest.update(f"{name}{entry.shape}{entry.dtype}".encode() + files.checksums[name])
    return digest.digest()


def _finite_test(entry: Entry) -> Callable[[NDArray[np.uint8]], bool] | None:
    if entry.dtype in _NOT_FINITE:
        return lambda data: _floats_are_finite(data, entry.dtype)
    if entry.dtype in _BLOCK_TYPES_BY_NAME:
        return lambda data: _blocks_are_finite(data, _BLOCK_TYPES_BY_NAME[entry.dtype])
    if entry.dtype == "U8" and entry.key.endswith(("_scales", ".weight_scale")):
        return lambda data: bool(data.max() != _MXFP4_NAN)
    return None


def _floats_are_finite(data: NDArray[np.uint8], dtype: str) -> bool:
    width, limit = _NOT_FINITE[dtype]
    # The signed maximum is the positive float of greatest magnitude, and the unsigned maximum the
    # negative one.
    positive, negative = (int(data.view(f"<{kind}{width}").max()) for kind in "iu")
    return positive < limit and negative < limit + (1 << 8 * width - 1)


def _blocks_are_finite(data: NDArray[np.uint8], block: BlockType) -> bool:
    if block.floats:
        return bool(data[:: block.size].max() != _MXFP4_NAN)
    halves = data.view("<u2").reshape(-1, block.size // 2)
    return all(
        _floats_are_finite(halves[:, offset // 2].copy().view(np.uint8), "F16")
        for offset in block.scale_offsets
    )
