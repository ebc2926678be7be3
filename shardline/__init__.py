"""Shardline's Python client. The names in `__all__` are public; modules that start with an
underscore, `shardline_router` and `shardline_shard` are internal."""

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
