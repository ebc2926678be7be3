"""The adapters that a router has sent."""

import tempfile
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath

from shardline_proto import shard_pb2 as pb
from shardline_shard.adapters.base import Base
from shardline_shard.adapters.prepared import Prepared, prepare
from shardline_shard.errors import LoadError
from shardline_shard.model.loaded import Model


class Store(dict[str, Prepared]):
    """By the router's id for each."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model = model

    @cached_property
    def base(self) -> Base:
        return Base(self._model)

    def receive(self, chunks: Iterable[pb.AdapterChunk]) -> pb.AdapterInfo:
        with tempfile.TemporaryDirectory(prefix="shardline-") as name:
            id = ""
            try:
                for chunk in chunks:
                    id, relative = chunk.adapter, PurePosixPath(chunk.file)
                    if relative.is_absolute() or ".." in relative.parts:
                        raise LoadError(f"the file name {chunk.file!r} leaves its folder")
                    Path(name, relative).parent.mkdir(exist_ok=True)
                    with Path(name, relative).open("ab") as file:
                        file.write(chunk.data)
                self[id] = adapter = prepare(Path(name), self.base)
            except (LoadError, OSError) as error:
                raise LoadError(str(error).replace(f"{name}/", "").replace(name, "it")) from None
        gate = adapter.gate
        return pb.AdapterInfo(
            kind=adapter.kind,
            room=adapter.room,
            experts=gate.experts if gate else [],
            modules=gate.modules if gate else [],
        )
