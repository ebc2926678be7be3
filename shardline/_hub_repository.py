"""One revision of a Hub repository: its files' names, their first bytes, and their download."""

import contextlib
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    utils,
)

from shardline_proto import gguf_header

_FIRST_RANGE_BYTES = 1 << 20


@dataclass
class Repository:
    id: str
    revision: str | None
    names: frozenset[str]
    folder: Path | None  # its snapshot in the cache, once there is one
    online: bool  # if not, `names` are only those in the cache

    @classmethod
    def from_hub(cls, id: str, revision: str | None) -> "Repository":
        info = HfApi().model_info(id, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        names = frozenset(file.rfilename for file in info.siblings or ())
        folder = None
        with contextlib.suppress(errors.LocalEntryNotFoundError):
            folder = _cached_snapshot(id, revision, [])
        return cls(
            id, revision, names, folder if folder and folder.name == info.sha else None, True
        )

    @classmethod
    def from_cache(cls, id: str, revision: str | None, required: list[str]) -> "Repository":
        """Fails if the cache lacks a file in `required` that the Hub is known to have."""
        folder = _cached_snapshot(id, revision, required)
        files = (path for path in folder.rglob("*") if path.is_file())
        names = frozenset(path.relative_to(folder).as_posix() for path in files)
        return cls(id, revision, names, folder, False)

    def has_cached(self, names: Collection[str]) -> bool:
        return (folder := self.folder) is not None and all((folder / n).is_file() for n in names)

    def download(self, names: Collection[str], quiet: bool = False) -> Path:
        """Downloads those of the files that are not cached. Returns the snapshot's folder."""
        if self.folder and self.has_cached(names):
            return self.folder
        if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
            (utils.disable_progress_bars if quiet else utils.enable_progress_bars)()
        # By name, as a snapshot needs a listing of its commit, which a mirror may lack. config.json
        # comes last, so that a cache which has it is not missing the other config files.
        for name in sorted(names, key=lambda name: (name == "config.json", name)):
            # The first download records which commit a branch is at, for starts without the Hub.
            # Later ones stay on that commit.
            revision = self.folder.name if self.folder else self.revision
            path = hf_hub_download(self.id, name, revision=revision)
            self.folder = Path(path).parents[name.count("/")]
        assert self.folder
        return self.folder

    def gguf_start(self, name: str) -> bytes:
        """Downloads ever longer prefixes of a GGUF file, until one holds the whole header."""
        size = _FIRST_RANGE_BYTES
        while True:
            data = self._first_bytes(name, size)
            try:
                gguf_header.parse(data, f"{self.id}/{name}")
                return data
            except gguf_header.CutOffError:
                if len(data) < size or size >= gguf_header.MAX_HEADER_BYTES:
                    raise
            size *= 4

    def _first_bytes(self, name: str, size: int) -> bytes:
        url = hf_hub_url(self.id, name, revision=self.revision)
        headers = utils.build_hf_headers() | {"range": f"bytes=0-{size - 1}"}
        data = bytearray()
        with utils.get_session().stream(
            "GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        ) as response:
            utils.hf_raise_for_status(response)
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= size:  # a mirror may ignore the range
                    break
        return bytes(data[:size])


def _cached_snapshot(id: str, revision: str | None, required: list[str]) -> Path:
    return Path(
        snapshot_download(id, revision=revision, allow_patterns=required, local_files_only=True)
    )
