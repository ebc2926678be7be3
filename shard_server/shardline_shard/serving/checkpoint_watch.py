"""Tells whether loading the checkpoint again could give another model."""

import contextlib
import time
from pathlib import Path

from shardline_proto.checkpoint_files import gguf_parts
from shardline_shard.weights.files import FileVersion, file_version

_SETTLE_SECONDS = 1.0
_SUFFIXES = (".safetensors", ".json")


class CheckpointWatch:
    def __init__(self, path: Path) -> None:
        """Made before loading. `path` is a folder, or a GGUF file."""
        self.path = path
        self._loaded = self._latest = self._versions()
        self._latest_since = time.monotonic()

    def has_new_version(self) -> bool:
        """Whether the files differ from those loaded, and have stopped changing."""
        if (versions := self._versions()) != self._latest:
            self._latest, self._latest_since = versions, time.monotonic()
        return versions != self._loaded and time.monotonic() - self._latest_since >= _SETTLE_SECONDS

    def _versions(self) -> dict[Path, FileVersion]:
        versions = {}
        with contextlib.suppress(OSError):
            for file in self._files():
                with contextlib.suppress(OSError):
                    versions[file] = file_version(file)
        return versions

    def _files(self) -> list[Path]:
        if self.path.is_dir():
            # sentence-transformers keeps each module in a numbered folder.
            files = [*self.path.iterdir(), *self.path.glob("[0-9]*_*/*")]
            return [file for file in files if file.suffix.lower() in _SUFFIXES]
        return [self.path.with_name(name) for name in gguf_parts(self.path.name)]
