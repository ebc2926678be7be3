"""Puts a chat's images into its prompt, and finds the positions of their tiles."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from shardline_router.core.errors import RequestError, invalid
from shardline_router.core.request import Chat, Tool
from shardline_router.core.tiles import Tile, TileSpan
from shardline_router.images.layout import Layout
from shardline_router.images.processors import Processor

_ZERO_WIDTH_SPACE = "\u200b"


def escaped(chat: Chat, processor: Processor) -> Chat:
    """Breaks up the tokens for images wherever the caller's text spells them, so they stay text."""

    def escape(value: Any) -> Any:
        if isinstance(value, str):
            for token in {processor.placeholder, processor.image_token}:
                value = value.replace(token, token[0] + _ZERO_WIDTH_SPACE + token[1:])
        elif isinstance(value, dict):
            return {escape(key): escape(entry) for key, entry in value.items()}
        elif isinstance(value, list):
            return list(map(escape, value))
        return value

    return dataclasses.replace(
        chat,
        messages=escape(chat.messages),
        variables=escape(chat.variables),
        tools=[Tool(*map(escape, tool)) for tool in chat.tools],
    )


def expanded(text: str, layouts: Sequence[Layout], processor: Processor) -> str:
    """Replaces each of the chat template's placeholders with the tokens of its image."""
    first, *rest = text.split(processor.placeholder)
    if len(rest) != len(layouts):
        raise _mismatch(len(layouts), processor)
    return first + "".join(layout.text + after for layout, after in zip(layouts, rest, strict=True))


def check_tokens(
    ids: list[int], image_id: int, layouts: Sequence[Layout], processor: Processor
) -> None:
    if ids.count(image_id) != sum(layout.num_tokens for layout in layouts):
        raise _mismatch(len(layouts), processor)


def tile_spans(ids: list[int], image_id: int, tiles: Iterable[Tile]) -> tuple[TileSpan, ...]:
    """The prompt must have passed `check_tokens`."""
    spans, end = [], 0
    for tile in tiles:
        start = ids.index(image_id, end)
        spans.append(TileSpan(start, end := start + tile.num_tokens, tile))
    return tuple(spans)


def _mismatch(count: int, processor: Processor) -> RequestError:
    return invalid(
        "messages",
        f"have {count} image{'s' * (count != 1)}, but the chat template did not write one "
        f"{processor.placeholder} token for each; put images in the user's messages, and use the "
        "model's own template",
    )
