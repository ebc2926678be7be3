"""The sampling settings that a checkpoint recommends."""

import logging
import reprlib
from pathlib import Path
from typing import Any

from shardline_proto import gguf_header
from shardline_router.core.errors import StartupError
from shardline_router.core.limits import SAMPLING_RANGES
from shardline_router.text.files import read_settings

_GGUF_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}

log = logging.getLogger(__name__)


def read_sampling_defaults(path: Path) -> dict[str, float]:
    """Reads a transformers folder or a GGUF file. The keys are `Request`'s field names."""
    if path.is_file():
        try:
            return _valid(gguf_header.read(path).metadata, _GGUF_KEYS, path)
        except gguf_header.GgufError as error:
            raise StartupError(str(error)) from None
    values = read_settings(path := path / "generation_config.json")
    if values.get("do_sample") is False:  # Then transformers applies nothing but the penalties.
        penalties = {name: name for name in SAMPLING_RANGES if name.endswith("_penalty")}
        return _valid(values, penalties, path) | {"temperature": 0}
    return _valid(values, {name: name for name in SAMPLING_RANGES}, path)


def _valid(values: dict[str, Any], keys: dict[str, str], path: Path) -> dict[str, float]:
    """Leaves out bad values, which would otherwise fail every request that relies on them."""
    defaults: dict[str, float] = {}
    for name, key in keys.items():
        value, bounds = values.get(key), SAMPLING_RANGES[name]
        if value is None or (name == "top_k" and value == -1):
            continue
        if type(value) not in (int, float) or not bounds.holds(value):
            reason = f"a number that is {bounds}"
        elif name == "top_k" and value % 1:
            reason = "a whole number"
        else:
            defaults[name] = int(value) if name == "top_k" else value
            continue
        log.warning("%s: ignoring `%s`, as %s is not %s", path, key, reprlib.repr(value), reason)
    return defaults
