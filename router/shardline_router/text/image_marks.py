"""Carries a chat's images through `history.adapt`, which works on text, and into content parts."""

import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shardline_router.text.traits import Message

# While a history is adapted, an image is a mark with its number. No caller can guess the secret.
_SECRET = secrets.token_hex(16)
_MARK = re.compile(rf"<{_SECRET}:(\d+)>")


def as_marks(messages: Sequence[Message]) -> list[Message]:
    """Makes each content a string. Images are numbered as in `Chat.images`."""
    marked, number = [], 0
    for message in messages:
        if isinstance(parts := message["content"], list):
            text = ""
            for part in parts:
                text += part if isinstance(part, str) else f"<{_SECRET}:{number}>"
                number += not isinstance(part, str)
            message = message | {"content": text}
        marked.append(message)
    return marked


def moved_to_user(messages: list[Message], shows_images: Callable[[str], bool]) -> list[Message]:
    """Where the template would drop a role's images, they follow in a turn of the user's.

    A tool's images wait for the last of the results, as nothing may come between those.
    """
    turns, waiting = [], ""
    for message in messages:
        if waiting and message["role"] == "user":
            message, waiting = message | {"content": waiting + message["content"]}, ""
        elif waiting and message["role"] == "assistant":
            turns.append({"role": "user", "content": waiting})
            waiting = ""
        marks = "".join(found[0] for found in _MARK.finditer(message["content"]))
        if marks and message["role"] != "user" and not shows_images(message["role"]):
            waiting += marks
            message = message | {"content": _MARK.sub("(see the next image)", message["content"])}
        turns.append(message)
    return turns + [{"role": "user", "content": waiting}] * bool(waiting)


def as_parts(messages: list[Message]) -> tuple[list[Message], list[int]]:
    """Turns the marks into parts. Also returns the images' numbers, in their new order."""
    order: list[int] = []

    def split(part: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if not _MARK.search(part.get("text", "")):
            yield part
            return
        for index, piece in enumerate(_MARK.split(part["text"])):
            if index % 2:
                order.append(int(piece))
                yield {"type": "image"}
            elif piece:
                yield {"type": "text", "text": piece}

    turns = []
    for message in messages:
        if isinstance(content := message["content"], str) and _MARK.search(content):
            content = [{"type": "text", "text": content}]
        if isinstance(content, list):
            message = message | {"content": [new for part in content for new in split(part)]}
        turns.append(message)
    return turns, order
