"""Shardline's Python client. The names in `__all__` are public; modules that start with an
underscore, `shardline_router` and `shardline_shard` are internal."""

from shardline.client import AsyncClient, Client, Message, Options, ShardlineError

__all__ = ["AsyncClient", "Client", "Message", "Options", "ShardlineError"]
