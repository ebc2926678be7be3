"""The adapters that a router has sent."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath

from shardline_proto import scratch
from shardline_proto import shard_pb2 as pb
from shardline_shard.adapters.base import Base
from shardline_shard.adapters.prepared import Prepared, prepare
from shardline_shard.common.errors import LoadError
from shardline_shard.models.loaded import Model


class Store(dict[str, Prepared]):
    """By the router's id for each."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model = model

    @cached_property
    def base(self) -> Base:
        return Base(self._model)

    def receive(self, chunks: Iterable[pb.AdapterChunk]) -> pb.AdapterInfo:
        try:
            with scratch.temporary_folder() as folder:
                adapter = self._read(chunks, folder.path)
        except OSError as error:
            raise LoadError(f"the shard {scratch.explain(error)}") from None
        gate = adapter.gate
        return pb.AdapterInfo(
            kind=adapter.kind,
            num_values=adapter.room,
            experts=gate.experts if gate else [],
            modules=gate.modules if gate else [],
        )

    def _read(self, chunks: Iterable[pb.AdapterChunk], folder: Path) -> Prepared:
        id = ""
        for chunk in chunks:
            id, relative = chunk.adapter, PurePosixPath(chunk.file)
            if relative.is_absolute() or ".." in relative.parts:
                raise LoadError(f"the file name {chunk.file!r} leaves its folder")
            (folder / relative).parent.mkdir(exist_ok=True)
            with (folder / relative).open("ab") as file:
                file.write(chunk.data)
        try:
            self[id] = adapter = prepare(folder, self.base)
        except (LoadError, FileNotFoundError) as error:
            reason = str(error).replace(f"{folder}/", "").replace(str(folder), "it")
            raise LoadError(reason) from None
        return adapter
