import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from shardline_proto import shard_pb2 as pb

_CHUNK_BYTES = 1 << 20


class Adapter:
    """One loading of an adapter. It keeps a copy of the files, so that a shard which restarts gets
    the same ones, whatever has become of the originals."""

    def __init__(self, name: str, files: dict[str, Path]) -> None:
        self.name, self.id = name, secrets.token_hex(16)
        self.info = pb.AdapterInfo()  # from the shards that accepted it
        self.refusal: str | None = None
        self.users = 0  # open calls
        self.file_bytes = sum(path.stat().st_size for path in files.values())
        self._folder, self._names = tempfile.TemporaryDirectory(prefix="shardline-"), list(files)
        for own, path in files.items():
            Path(self._folder.name, own).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, Path(self._folder.name, own))

    @property
    def room(self) -> int:
        return self.info.room

    def chunks(self) -> Iterator[pb.AdapterChunk]:
        for name in self._names:
            yield pb.AdapterChunk(adapter=self.id, file=name)
            with Path(self._folder.name, name).open("rb") as file:
                while data := file.read(_CHUNK_BYTES):
                    yield pb.AdapterChunk(adapter=self.id, file=name, data=data)

    def close(self) -> None:
        self._folder.cleanup()
