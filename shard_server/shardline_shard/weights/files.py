"""The tensors in a folder's safetensors files."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardline_shard.errors import LoadError
from shardline_shard.weights.config import Config

_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt")


@dataclass(frozen=True)
class Entry:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it


class TensorFiles:
    """Names are given without `prefix`, which some writers put before them and some do not."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        self.folder = folder
        self.entries: dict[str, Entry] = {}
        for file in _weight_files(folder):
            try:
                with safe_open(file, "pt") as opened:
                    for key in opened.keys():  # noqa: SIM118 - not a dict
                        view = opened.get_slice(key)
                        self._add(
                            Entry(file, key, tuple(view.get_shape()), view.get_dtype()), prefix
                        )
            except (SafetensorError, OSError) as error:
                raise LoadError(
                    f"{file} is cut off or is not a safetensors file ({error}); download it again"
                ) from None

    def _add(self, entry: Entry, prefix: str) -> None:
        other = self.entries.setdefault(entry.key.removeprefix(prefix), entry)
        if other is not entry:
            raise LoadError(
                f"{other.file} and {entry.file} both hold {entry.key}; "
                "keep only one set of weights in the folder"
            )

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise LoadError(f"{self.folder} has no tensor {name}; the checkpoint is incomplete")
        return self.entries[name]

    def digest(self) -> bytes:
        """Covers every tensor's name, shape and type, and 4 KiB from its start, middle and end."""
        digest = hashlib.sha256()
        for file in {entry.file: None for entry in self.entries.values()}:
            with safe_open(file, "pt") as opened:
                for name, entry in sorted(self.entries.items()):
                    if entry.file == file and 0 not in entry.shape:
                        data = opened.get_tensor(entry.key).view(-1).view(torch.uint8).numpy()
                        digest.update(f"{name}{entry.shape}{entry.dtype}".encode())
                        for start in (0, len(data) // 2, max(0, len(data) - 4096)):
                            digest.update(data[start : start + 4096].tobytes())
        return digest.digest()

    def read(self, name: str, shape: tuple[int, ...], *parts: range) -> Tensor:
        """Part of a tensor, as a view of the mapped file: only what is touched is read."""
        entry = self.entry(name)
        if entry.shape != shape:
            raise LoadError(
                f"{entry.file}: {entry.key} has shape {list(entry.shape)}, "
                f"but the config implies {list(shape)}"
            )
        # Opened anew each time, so that its pages leave this process with the tensor.
        with safe_open(entry.file, "pt") as opened:
            tensor: Tensor = opened.get_tensor(entry.key)
        return tensor[tuple(slice(part.start, part.stop) for part in parts)]


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if index.is_file():
        names = {str(name) for name in Config.read(index).section("weight_map").values.values()}
        for name in sorted(names):
            if Path(name).name != name or not (folder / name).is_file():
                raise LoadError(
                    f"{index} lists {name}, which is not in {folder}; download it again"
                )
        return [folder / name for name in sorted(names)]
    files = sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() == ".safetensors" and not path.name.startswith(".")
    )
    if files:
        return files
    if any(any(folder.glob(pattern)) for pattern in _PICKLES):
        raise LoadError(
            f"{folder} has only pickled weights, which can run code and are never loaded. "
            "If you trust them, convert them with transformers: "
            "AutoModelForCausalLM.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        )
    raise LoadError(f"{folder} has no .safetensors file")
