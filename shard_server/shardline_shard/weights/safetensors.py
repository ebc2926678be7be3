"""The tensors in a folder's safetensors files."""

import json
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

from shardline_proto.checkpoint_files import is_present, loose_weight_files, why_unreadable
from shardline_shard.common.errors import LoadError
from shardline_shard.weights.config import Config
from shardline_shard.weights.files import Entry, file_version

_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt")


def folder_entries(folder: Path) -> list[Entry]:
    return [entry for file in _weight_files(folder) for entry in file_entries(file)]


def file_entries(file: Path) -> Iterator[Entry]:
    if reason := why_unreadable(file):
        raise LoadError(reason)
    try:
        version = file_version(file)
        # The library checks the header, but does not tell where the tensors are.
        with safe_open(file, "numpy"), file.open("rb") as opened:
            length = int.from_bytes(opened.read(8), "little")
            header = json.loads(opened.read(length))
    except (SafetensorError, OSError, ValueError) as error:
        raise LoadError(
            f"{file} is cut off or is not a safetensors file ({error}); download it again"
        ) from None
    header.pop("__metadata__", None)
    for key, info in header.items():
        start, end = info["data_offsets"]
        shape, offset = tuple(info["shape"]), 8 + length + start
        yield Entry(file, version, key, shape, info["dtype"], offset, end - start)


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if is_present(folder / "model.safetensors"):
        return [folder / "model.safetensors"]
    if is_present(index):
        names = {str(name) for name in Config.read(index).section("weight_map").values.values()}
        for name in sorted(names):
            if Path(name).name != name or not is_present(folder / name):
                raise LoadError(
                    f"{index} lists {name}, which is not in {folder}; download it again"
                )
        return [folder / name for name in sorted(names)]
    if loose := loose_weight_files(path.name for path in folder.iterdir()):
        return [folder / name for name in loose]
    if any(any(folder.glob(pattern)) for pattern in _PICKLES):
        raise LoadError(
            f"{folder} has only pickled weights, which can run code and are never loaded. "
            "If you trust them, convert them with transformers: "
            "AutoModelForCausalLM.from_pretrained(FOLDER).save_pretrained(FOLDER), or with the "
            "model's own class if it does not generate"
        )
    raise LoadError(f"{folder} has no .safetensors file")
