"""What every API asks for when it loads a model while the others serve."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MAX_MODELS = 64
MAX_REQUEST_CHARACTERS = 16 << 10  # in a `LoadRequest`, as JSON


@dataclass(frozen=True, kw_only=True)
class LoadRequest:
    """Errors use these names for the fields."""

    name: str = ""  # what clients will send as `model`; by default `source`
    # A Hub id, or a path in --model-folder. Empty loads again the model that has, or had, the name.
    source: str = ""
    revision: str = ""
    shards: Sequence[str] = ()  # their addresses; only for a router that `serve` did not start
    # As in a model's entry in a config file. A value may be text, as on the command line.
    flags: Mapping[str, Any] = field(default_factory=dict)
    replace: bool = False  # whether it may swap out a model of that name
