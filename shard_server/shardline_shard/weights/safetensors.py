"""The tensors in a folder's safetensors files."""

import json
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

from shardline_shard.errors import LoadError
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import Entry

_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt")


def folder_entries(folder: Path) -> list[Entry]:
    return [entry for file in _weight_files(folder) for entry in file_entries(file)]


def file_entries(file: Path) -> Iterator[Entry]:
    try:
        # The library checks the header, but does not tell where the tensors are.
        with safe_open(file, "numpy"), file.open("rb") as opened:
            length = int.from_bytes(opened.read(8), "little")
            header = json.loads(opened.read(length))
    except (SafetensorError, OSError) as error:
        raise LoadError(
            f"{file} is cut off or is not a safetensors file ({error}); download it again"
        ) from None
    header.pop("__metadata__", None)
    for key, info in header.items():
        start, end = info["data_offsets"]
        yield Entry(file, key, tuple(info["shape"]), info["dtype"], 8 + length + start, end - start)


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
