"""The adapters that a router has sent."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath

from shardline_proto import scratch
from shardline_proto import shard_pb2 as pb
from shardline_shard.adapters.base_model import BaseModel
from shardline_shard.adapters.packed import PackedAdapter, read_adapter
from shardline_shard.common.errors import LoadError
from shardline_shard.models.loaded import Model


class AdapterStore(dict[str, PackedAdapter]):
    """The adapters in the host's memory, by the router's id for each."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model = model

    @cached_property
    def base(self) -> BaseModel:
        return BaseModel(self._model)

    def receive(self, chunks: Iterable[pb.AdapterChunk]) -> pb.AdapterInfo:
        try:
            with scratch.temporary_folder() as folder:
                adapter = self._read(chunks, folder.path)
        except OSError as error:
            raise LoadError(f"the shard {scratch.explain(error)}") from None
        classifier = adapter.classifier
        return pb.AdapterInfo(
            kind=adapter.kind,
            num_values=adapter.num_values,
            experts=classifier.experts if classifier else [],
            modules=classifier.modules if classifier else [],
        )

    def _read(self, chunks: Iterable[pb.AdapterChunk], folder: Path) -> PackedAdapter:
        id = ""
        for chunk in chunks:
            id, relative = chunk.adapter, PurePosixPath(chunk.file)
            if relative.is_absolute() or ".." in relative.parts:
                raise LoadError(f"the file name {chunk.file!r} leaves its folder")
            (folder / relative).parent.mkdir(exist_ok=True)
            with (folder / relative).open("ab") as file:
                file.write(chunk.data)
        try:
            self[id] = adapter = read_adapter(folder, self.base)
        except (LoadError, FileNotFoundError) as error:
            reason = str(error).replace(f"{folder}/", "").replace(str(folder), "it")
            raise LoadError(reason) from None
        return adapter
