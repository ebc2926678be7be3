"""Tool calls and reasoning: how a model writes them, and how to parse and to force them."""

from shardline_router.text.tools.presets import NAMES as FORMATS

__all__ = ["FORMATS"]
