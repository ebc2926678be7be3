"""One loaded adapter, and the router's copy of its files."""

import contextlib
import hashlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from shardline_proto import scratch
from shardline_proto import shard_pb2 as pb

_CHUNK_BYTES = 1 << 20


class CopyError(Exception):
    """Copying to the temporary folder failed. The message names the folder and the fix."""


class Adapter:
    """Loading an adapter again makes a new Adapter, with a new id.

    It keeps a copy of the files, so that a restarted shard gets the same bytes even if the
    originals have changed. The copy is one unlinked temporary file, so nothing can delete it.
    """

    def __init__(self, name: str, files: dict[str, Path]) -> None:
        self.name, self.id = name, secrets.token_hex(16)
        self.info = pb.AdapterInfo()  # from the shards that accepted it
        self.refusal: str | None = None  # why a shard refused it
        self.users = 0  # the open calls that use it
        self.file_bytes = 0
        self._extents: dict[str, range] = {}  # where each file is in the copy
        with _copying():
            self._copy = scratch.unnamed_file()
        try:
            digests = [(name, self._append(name, path)) for name, path in files.items()]
        except BaseException:
            self.close()
            raise
        # It stands for the files' names and content, so it is the same in every router.
        self.digest = hashlib.sha256(repr(sorted(digests)).encode()).digest()

    def _append(self, file_name: str, path: Path) -> bytes:
        """Copies one file, and returns its SHA-256."""
        start, content = self.file_bytes, hashlib.sha256()
        with path.open("rb") as source:
            while data := source.read(_CHUNK_BYTES):
                content.update(data)
                with _copying():
                    self.file_bytes += self._copy.write(data)
                    self._copy.flush()
        self._extents[file_name] = range(start, self.file_bytes)
        return content.digest()

    @property
    def num_values(self) -> int:
        """Its size in the adapter pool on the device, counted in weights."""
        return self.info.num_values

    def chunks(self) -> Iterator[pb.AdapterChunk]:
        for name, extent in self._extents.items():
            yield pb.AdapterChunk(adapter=self.id, file=name)
            for offset in extent[::_CHUNK_BYTES]:
                # pread has no file position, so several shards can be served at once.
                size = min(_CHUNK_BYTES, extent.stop - offset)
                data = os.pread(self._copy.fileno(), size, offset)
                yield pb.AdapterChunk(adapter=self.id, file=name, data=data)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # on a full disk, closing fails to flush once more
            self._copy.close()


@contextlib.contextmanager
def _copying() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CopyError(scratch.explain(error)) from None
