"""From a model id to a folder, or to a GGUF file."""

import json
import os
import re
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from shardline._errors import CommandError

_CHECK = """
import pathlib, sys
from shardline_shard.errors import LoadError
from shardline_shard.load import check_config
try:
    check_config(pathlib.Path(sys.argv[1]))
except LoadError as error:
    print(error)
"""
_LATER_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$", re.IGNORECASE)
_SETTINGS = [
    "config.json", "generation_config.json", "quantize_config.json", "quant_config.json",
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
    "chat_template.jinja", "chat_template.json", "model.safetensors.index.json",
]  # fmt: skip


def resolve(model_id: str, revision: str | None, weights: bool) -> Path:
    """Downloads only what is read: never code or pickles, and weights only if asked for."""
    local = Path(model_id).expanduser()
    if local.is_dir():
        only_gguf = not (local / "config.json").exists() and _ggufs(local)
        return _one_gguf(model_id, only_gguf) if only_gguf else local.resolve()
    if local.exists():
        if local.suffix.lower() == ".gguf":
            return local.absolute()  # not resolved: its other parts are beside the link
        raise CommandError(
            f"--model-id {model_id} is a file; give a .gguf, or the folder that holds config.json"
        )
    if model_id.startswith(("/", ".", "~")) or model_id.count("/") > 1:
        raise CommandError(f"--model-id {model_id}: there is no such folder or file")
    if ":" in model_id:
        return _hub_gguf(model_id, revision, weights)

    folder = _download(model_id, revision, _SETTINGS, quiet=True)
    if not (folder / "config.json").exists():
        raise CommandError(
            f"{model_id} has no config.json; if it holds GGUF files, name one: {model_id}:Q4_0"
        )
    if not weights:
        return folder
    if not any(folder.glob("*.safetensors")):
        _check_config(folder)
    for patterns in (_indexed(folder) or ["model.safetensors"], ["*.safetensors"]):
        cached = all((folder / name).is_file() for name in patterns)
        if cached or any(_download(model_id, folder.name, patterns).glob("*.safetensors")):
            return folder
    raise CommandError(
        f"{model_id} has no .safetensors weights, and pickled ones are never loaded as "
        "they can run "
        "code. If you trust them, convert them with transformers and serve the folder: "
        f"AutoModelForCausalLM.from_pretrained({model_id!r}).save_pretrained(FOLDER)"
    )


def resolve_draft(model_id: str | None) -> Path | None:
    try:
        return resolve(model_id, None, weights=True) if model_id else None
    except CommandError as error:
        reason = str(error).removeprefix("--model-id ")
        raise CommandError(f"--draft-model {reason}") from None


def _check_config(folder: Path) -> None:
    """In a process of its own, which takes torch's memory with it."""
    command = [sys.executable, "-P", "-c", _CHECK, str(folder)]
    if reason := subprocess.run(command, capture_output=True, text=True).stdout.strip():
        raise CommandError(reason)


def _hub_gguf(model_id: str, revision: str | None, weights: bool) -> Path:
    repo, _, quant = model_id.partition(":")
    if not re.fullmatch(r"[\w.-]+", quant, re.ASCII):
        raise CommandError(f"--model-id {model_id}: after the colon goes a type, such as Q4_K_M")
    any_case = "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in quant)
    named = any_case if quant.lower().endswith(".gguf") else f"*[-._/]{any_case}.gguf"
    # The first part has the tokenizer.
    split = f"*[-._/]{any_case}-{'[0-9]' * 5 if weights else '00001'}-of-*.gguf"
    folder = _download(repo, revision, [named, split], ignored=["*mmproj*"])
    found = [
        path
        for path in _ggufs(folder, "**/*")
        if any(fnmatchcase(str(path.relative_to(folder)), own) for own in (named, split))
    ]
    if not found:
        raise CommandError(f"{repo} has no GGUF file whose name ends in {quant}; see its file list")
    return _one_gguf(model_id, found)


def _ggufs(folder: Path, pattern: str = "*") -> list[Path]:
    """Of a split file, the first part."""
    return sorted(
        path
        for path in folder.glob(pattern)
        if path.suffix.lower() == ".gguf"
        and not (_LATER_PART.search(path.name) or "mmproj" in path.name or path.name[0] == ".")
    )


def _one_gguf(model_id: str, paths: list[Path]) -> Path:
    if len(paths) > 1:
        names = ", ".join(path.name for path in paths)
        raise CommandError(f"--model-id {model_id} could be any of {names}; name one of them")
    return paths[0].absolute()


def _indexed(folder: Path) -> list[str]:
    try:
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        return sorted(
            {name for name in index["weight_map"].values() if name.endswith(".safetensors")}
        )
    except (OSError, ValueError, LookupError, AttributeError, TypeError):
        return []  # the shard says what is wrong with it


def _download(
    model_id: str,
    revision: str | None,
    patterns: list[str],
    quiet: bool = False,
    ignored: list[str] | None = None,
) -> Path:
    from huggingface_hub import errors, snapshot_download, utils

    if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        (utils.disable_progress_bars if quiet else utils.enable_progress_bars)()
    try:
        return Path(
            snapshot_download(
                model_id,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=ignored or ["*/*"],
            )
        )
    except errors.GatedRepoError:
        reason = "it is gated; accept its terms on the Hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision!r}; check --revision"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = (
            "it is neither a folder nor on the Hub; check the name, or set HF_TOKEN if "
            "it is private"
        )
    except Exception as error:  # the network library's own errors come through as well
        reason = f"it is not cached and could not be downloaded ({' '.join(str(error).split())})"
    raise CommandError(f"--model-id {model_id}: {reason}")
