"""Shardline's Python client, and `LLM`. The names in `__all__` are public; modules that start with
an underscore, `shardline_router` and `shardline_shard` are internal."""

import importlib.util
import typing

from shardline.client import (
    Adapter,
    AsyncClient,
    Client,
    Message,
    Options,
    Ranked,
    ShardlineError,
    choices,
    collect,
)

__all__ = [
    "LLM",
    "Adapter",
    "AsyncClient",
    "Client",
    "Message",
    "Options",
    "Ranked",
    "ShardlineError",
    "choices",
    "collect",
]

if typing.TYPE_CHECKING:
    from shardline._offline.llm import LLM
else:
    if not importlib.util.find_spec("shardline._offline"):
        __all__.remove("LLM")

    def __getattr__(name):
        """Imports `LLM` on first use, so that the client stays quick to import."""
        if name != "LLM":
            raise AttributeError(f"module 'shardline' has no attribute {name!r}")
        if name not in __all__:
            raise ImportError(
                "LLM runs a server, so it needs the shardline package; shardline-client has only "
                "the client"
            )
        return importlib.import_module("shardline._offline.llm").LLM
