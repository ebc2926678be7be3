"""Reads a model's small files. Every failure is a `FileError` that names the file."""

import json
from pathlib import Path
from typing import Any

from shardline_proto.checkpoint_files import is_present, why_unreadable


class FileError(Exception):
    pass


def read_bytes(path: Path) -> bytes:
    if reason := why_unreadable(path):
        raise FileError(reason)
    try:
        return path.read_bytes()
    except OSError as error:
        raise FileError(f"cannot read {path}: {error}") from None


def read_text(path: Path) -> str:
    data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data))  # which also drops a byte-order mark
    except UnicodeError as error:
        raise FileError(f"cannot read {path}: {error}; download it again") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is not valid JSON ({error}); download it again") from None


def read_settings(path: Path) -> dict[str, Any]:
    """Reads a JSON object. A missing file counts as an empty one."""
    if not is_present(path):
        return {}
    if not isinstance(values := read_json(path), dict):
        raise FileError(f"{path} must hold a JSON object")
    return values
