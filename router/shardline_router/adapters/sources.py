"""Finds an adapter's files from a path or a Hub id. Only JSON, safetensors and GGUF are read."""

from fnmatch import fnmatchcase
from pathlib import Path

from shardline_router.core.errors import excerpt

_ADAPTER_FILES = ["*.json", "*.gguf", "adapter_model.safetensors", "xlora_classifier.safetensors"]
_EXPERT_FILES = ["*/adapter_config.json", "*/adapter_model.safetensors"]
_IGNORED_FILES = [
    "token*",
    "vocab*",
    "train*",
    "special_tokens*",
    "added_tokens*",
    "*results.json",
    ".*",
]
MAX_FILES = 256


class SourceError(Exception):
    """Its message continues a sentence that starts with the source."""


def find(source: str, within: Path | None = None, anywhere: bool = False) -> dict[str, Path]:
    """The files, by name. A local source must be `within` that folder, unless `anywhere` is set."""
    try:
        local = Path(source).expanduser() if anywhere else within and within / source
        if anywhere and local and not local.exists():
            local = Path(source.rpartition("@")[0] or source)  # TGI also allows path@revision
        if local and local.exists():
            root = None if anywhere else within
            return _files(_confined(local, root), root)
        return _files(_download(source), None)
    except (OSError, ValueError, RuntimeError) as error:
        raise SourceError(f"cannot be read ({getattr(error, 'strerror', 'a bad path')})") from None


def _confined(path: Path, root: Path | None) -> Path:
    if root and not path.resolve().is_relative_to(root.resolve()):
        raise SourceError(_NOT_FOUND)
    return path


# A forbidden path gets the same message as a missing one, so that a caller cannot probe the disk.
_NOT_FOUND = "is neither a readable path (through the API, one in --adapter-folder) nor a Hub id"


def _files(path: Path, root: Path | None) -> dict[str, Path]:
    if path.is_file():
        if path.suffix.lower() != ".gguf":
            raise SourceError("is a file; give the adapter's folder, or a control vector's .gguf")
        return {"vector.gguf": path}
    found = {
        file.name: file
        for file in path.iterdir()
        if _wanted(file.name, _ADAPTER_FILES) and file.is_file()
    }
    config = found.get("adapter_config.json")
    if "xlora_config.json" in found or (
        config and b"XLORA" in _confined(config, root).read_bytes()
    ):
        found |= {
            str(file.relative_to(path)): file
            for pattern in _EXPERT_FILES
            for file in path.glob(pattern)
        }
    if not 0 < len(found) <= MAX_FILES:
        raise SourceError(f"must hold an adapter, of 1 to {MAX_FILES} files")
    return {name: _confined(file, root) for name, file in found.items()}


def _wanted(name: str, patterns: list[str]) -> bool:
    def matches(pattern: str) -> bool:
        return fnmatchcase(name.lower(), pattern)

    return any(map(matches, patterns)) and not any(map(matches, _IGNORED_FILES))


def _download(source: str) -> Path:
    from huggingface_hub import errors, snapshot_download, utils

    repo, _, revision = source.partition("@")
    try:
        utils.validate_repo_id(repo)
        if "/" not in repo:
            raise SourceError(_NOT_FOUND)
        folder = snapshot_download(
            repo,
            revision=revision or None,
            allow_patterns=_ADAPTER_FILES + _EXPERT_FILES,
            ignore_patterns=_IGNORED_FILES,
        )
    except (errors.HFValidationError, errors.RepositoryNotFoundError, SourceError):
        raise SourceError(_NOT_FOUND) from None
    except Exception as error:  # the network library's own errors come through as well
        raise SourceError(f"could not be downloaded: {excerpt(str(error))}") from None
    return Path(folder)
