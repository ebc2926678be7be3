"""Remembers which candidates won, in Triton's cache. A fault there only costs time."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
import triton
from triton.runtime.cache import get_cache_manager

Candidate = TypeVar("Candidate")

_FILE = "choices.json"


def winners(
    subject: object,
    offered: dict[int, dict[str, Candidate]],
    fastest: Callable[[dict[int, dict[str, Candidate]]], dict[int, str]],
    device: torch.device,
) -> dict[int, str]:
    """Gives fastest(offered), which is timed once for each subject, card and set of versions."""
    versions = [torch.__version__, triton.__version__, torch.cuda.get_device_name(device)]
    names = [(rows, list(named)) for rows, named in offered.items()]
    digest = hashlib.sha256(json.dumps([versions, subject, names]).encode()).hexdigest()
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, ArithmeticError):
        stored = json.loads(Path(get_cache_manager(digest).get_file(_FILE)).read_bytes())
        only = {rows: {(name := stored[str(rows)]): offered[rows][name]} for rows in offered}
        return fastest(only)  # which compiles and checks them
    found = fastest(offered)
    with contextlib.suppress(OSError):
        get_cache_manager(digest).put(json.dumps(found), _FILE, binary=False)
    return found
