"""What it takes to load a model or an adapter while the others serve, or after a restart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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


class AdapterRecord(NamedTuple):
    """How a restarted router finds an adapter again."""

    name: str
    source: str
    is_listed: bool  # in the flags. If not, its source must be in --adapter-folder, or on the Hub.
    digest: str  # of its files
