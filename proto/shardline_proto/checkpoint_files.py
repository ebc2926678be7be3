"""What the launcher, the router and the shards must agree on about a checkpoint's files."""

import os
import re
import stat
from collections.abc import Collection, Iterable
from pathlib import Path

MAX_VOCAB_SIZE = 1 << 22
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
# The first of these that a model has is its tokenizer.
TOKENIZER_FILES = (
    "tokenizer.json",
    "tekken.json",
    "tokenizer.model",
    "tiktoken.model",
    "vocab.txt",
)
# A part of a split GGUF file, as llama.cpp names it.
GGUF_PART = re.compile(
    r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)?", re.IGNORECASE
)
_LFS_POINTER = b"version https://git-lfs"


def is_present(path: Path) -> bool:
    """Like `exists`, but true of a dangling link, which must fail and not count as absent."""
    try:
        path.lstat()
    except FileNotFoundError:
        return path.parent.is_symlink() and not path.parent.exists()
    except NotADirectoryError:
        return False
    except OSError:
        pass  # it may be there, and reading it gives the reason
    return True


def why_unreadable(path: Path) -> str | None:
    """Returns an error message, or None if this is a regular file that can be read."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            return f"cannot read {path}: it is not a regular file"
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                return f"{path} is only a Git LFS pointer; run `git lfs pull` in its folder"
    except OSError as error:
        link = next((p for p in (path, path.parent) if os.path.islink(p)), None)  # noqa: PTH114
        if link and isinstance(error, FileNotFoundError) and not link.exists():
            return (
                f"{link} is a link to {link.readlink()}, which is missing; "
                "restore that, or download the model again"
            )
        return f"cannot read {path}: {error.strerror}"
    return None


def loose_weight_files(names: Iterable[str]) -> list[str]:
    """Picks the model's safetensors files from these names, for a checkpoint with no index."""
    found = sorted(
        name
        for name in names
        if name.lower().endswith(".safetensors") and "/" not in name and not name.startswith(".")
    )
    # These are an adapter, and the same weights again in Mistral's own layout.
    others = ("adapter_model", "consolidated")
    return [name for name in found if not name.startswith(others)] or found


def gguf_parts(first: str) -> list[str]:
    """Returns the names of all parts, given the first one's. An unsplit file has one part."""
    if not (part := GGUF_PART.fullmatch(first)) or int(part["number"]) != 1:
        return [first]
    return [
        f"{part['stem']}-{number:05}-of-{part['count']}{part['suffix'] or ''}"
        for number in range(1, max(1, int(part["count"])) + 1)
    ]


def find_tokenizer(folder: Path) -> Path | None:
    return next((folder / name for name in TOKENIZER_FILES if is_present(folder / name)), None)


def missing_tokenizer(model: str, names: Collection[str]) -> str:
    """The error message for a model whose files are `names`, with no tokenizer among them."""
    if "vocab.json" in names:
        return (
            f"{model} has no tokenizer.json, and its vocab.json is not supported. Serve a folder "
            "with the model's files, after writing one there with transformers: "
            f"AutoTokenizer.from_pretrained({model!r}).save_pretrained(FOLDER)"
        )
    return (
        f"{model} has no tokenizer.json, tekken.json, tokenizer.model or tiktoken.model; serve a "
        "folder with the model's files and the tokenizer of the model that it was made from"
    )
