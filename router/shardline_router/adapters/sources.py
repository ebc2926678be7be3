"""From a path or a Hub id to an adapter's files. Only settings, safetensors and GGUF are read."""

from fnmatch import fnmatchcase
from pathlib import Path

from shardline_router.core.errors import excerpt

_ROOT = ["*.json", "*.gguf", "adapter_model.safetensors", "xlora_classifier.safetensors"]
_EXPERT = ["*/adapter_config.json", "*/adapter_model.safetensors"]
_UNREAD = ["token*", "vocab*", "train*", "special_tokens*", "added_tokens*", "*results.json", ".*"]
MAX_FILES = 256


class SourceError(Exception):
    pass


def find(source: str, within: Path | None = None, anywhere: bool = False) -> dict[str, Path]:
    """Files by name. A local source must be `within` that folder, unless it may be `anywhere`."""
    try:
        local = Path(source).expanduser() if anywhere else within and within / source
        if anywhere and local and not local.exists():
            local = Path(source.rpartition("@")[0] or source)  # TGI allows a path a revision
        if local and local.exists():
            fence = None if anywhere else within
            return _files(_fenced(local, fence), fence)
        return _files(_download(source), None)
    except (OSError, ValueError, RuntimeError) as error:
        raise SourceError(f"cannot be read ({getattr(error, 'strerror', 'a bad path')})") from None


def _fenced(path: Path, fence: Path | None) -> Path:
    if fence and not path.resolve().is_relative_to(fence.resolve()):
        raise SourceError(_NOWHERE)
    return path


# The same whether or not something is there, so that a caller cannot probe the disk.
_NOWHERE = "is neither a readable path (through the API, one in --adapter-folder) nor a Hub id"


def _files(path: Path, fence: Path | None) -> dict[str, Path]:
    if path.is_file():
        if path.suffix.lower() != ".gguf":
            raise SourceError("is a file; give the adapter's folder, or a control vector's .gguf")
        return {"vector.gguf": path}
    found = {own.name: own for own in path.iterdir() if _wanted(own.name, _ROOT) and own.is_file()}
    config = found.get("adapter_config.json")
    if "xlora_config.json" in found or (config and b"XLORA" in _fenced(config, fence).read_bytes()):
        found |= {
            str(own.relative_to(path)): own for pattern in _EXPERT for own in path.glob(pattern)
        }
    if not 0 < len(found) <= MAX_FILES:
        raise SourceError(f"must hold an adapter, of 1 to {MAX_FILES} files")
    return {name: _fenced(own, fence) for name, own in found.items()}


def _wanted(name: str, patterns: list[str]) -> bool:
    def matches(own: list[str]) -> bool:
        return any(fnmatchcase(name.lower(), pattern) for pattern in own)

    return matches(patterns) and not matches(_UNREAD)


def _download(source: str) -> Path:
    from huggingface_hub import errors, snapshot_download, utils

    repo, _, revision = source.partition("@")
    try:
        utils.validate_repo_id(repo)
        if "/" not in repo:
            raise SourceError(_NOWHERE)
        folder = snapshot_download(
            repo, revision=revision or None, allow_patterns=_ROOT + _EXPERT, ignore_patterns=_UNREAD
        )
    except (errors.HFValidationError, errors.RepositoryNotFoundError, SourceError):
        raise SourceError(_NOWHERE) from None
    except Exception as error:  # the network library's own errors come through as well
        raise SourceError(f"could not be downloaded: {excerpt(str(error))}") from None
    return Path(folder)
