"""Reads a model's text files. Every failure is a `StartupError` that names the file."""

import json
from pathlib import Path
from typing import Any

from shardline_proto.checkpoint_files import is_present, why_unreadable
from shardline_router.core.errors import StartupError


def read_text(path: Path) -> str:
    if reason := why_unreadable(path):
        raise StartupError(reason)
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))  # which also drops a byte-order mark
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None


def read_settings(path: Path) -> dict[str, Any]:
    """Reads a JSON object. A missing file counts as an empty one."""
    if not is_present(path):
        return {}
    try:
        values = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON ({error}); download it again") from None
    if not isinstance(values, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return values
