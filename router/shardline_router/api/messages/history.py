"""Turns Anthropic's turns and content blocks into the messages of a chat template."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from shardline_router.api.messages.signatures import omitted_thinking
from shardline_router.core.errors import RequestError, excerpt, invalid
from shardline_router.core.request import Image, chat_message

# Coding agents open their system prompt with this line. It changes with every request, so no
# prefix would ever be found in the cache if it stayed.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header.*\n*")
_KINDS = {str: "a string", dict: "an object", bool: "true or false"}
_REFUSALS = {
    "image": "is an image, which only a user's message or a tool's result may have; move it there",
    "redacted_thinking": "is thinking that another server encrypted; remove it",
}


class Block(NamedTuple):
    """A content block, with its place in the request for errors to name."""

    data: dict[str, Any]
    path: str

    @property
    def type(self) -> str:
        return self.get("type", str)  # type: ignore[no-any-return]

    def get(self, name: str, kind: Any, default: Any = None) -> Any:
        """A field's value. The field is required unless it has a default."""
        value = self.data.get(name)
        value = default if value is None else value
        if not isinstance(value, kind):
            raise invalid(f"{self.path}.{name}", f"must be {_KINDS[kind]}")
        return value

    def content(self) -> list["Block"]:
        return blocks(self.data.get("content"), f"{self.path}.content")

    def source(self) -> "Block":
        return Block(self.get("source", dict), f"{self.path}.source")

    def refusal(self, expected: str) -> RequestError:
        reason = f"has the type {excerpt(self.type)}, which is not supported here; use {expected}"
        return invalid(self.path, _REFUSALS.get(self.type, reason))


class Turn(NamedTuple):
    role: str
    blocks: list[Block]


def blocks(content: Any, path: str) -> list[Block]:
    """A string counts as one text block, so that both forms give the same prompt."""
    if content is None or content == "":
        return []
    if isinstance(content, str):
        return [Block({"type": "text", "text": content}, path)]
    if not (isinstance(content, list) and all(isinstance(entry, dict) for entry in content)):
        raise invalid(path, "must be a string or a list of content blocks")
    return [Block(data, f"{path}.{index}") for index, data in enumerate(content)]


def template_messages(turns: Iterable[Turn]) -> list[dict[str, Any]]:
    """Neighbouring turns of the user, or of the assistant, count as one."""
    messages: list[dict[str, Any]] = []
    for role, group in groupby(turns, lambda turn: turn.role):
        if role == "system":
            texts = (_system_text(turn.blocks) for turn in group)
            messages += (_message(role, text) for text in texts if text)
        else:
            merged = [block for turn in group for block in turn.blocks]
            messages += _user_messages(merged) if role == "user" else [_assistant_message(merged)]
    return messages


def _message(
    role: str, content: str | Sequence[str | Image], tool_call_id: str | None = None
) -> dict[str, Any]:
    return chat_message(role, content, (), None, tool_call_id)


def _system_text(content: Sequence[Block]) -> str:
    texts = (_BILLING_HEADER.sub("", _plain_text(block)) for block in content)
    return "\n".join(filter(None, texts))


def _user_messages(content: Sequence[Block]) -> Iterator[dict[str, Any]]:
    """Tool results come first, because templates want them right after the calls."""
    others: list[str | Image] = []
    for block in content:
        if block.type == "tool_result":
            yield _message("tool", _result_parts(block), block.get("tool_use_id", str))
        else:
            others += _parts(block, "text, image, document, search_result or tool_result")
    if others or not content:
        yield _message("user", others)


def _assistant_message(content: Sequence[Block]) -> dict[str, Any]:
    """Rebuilds a reply as the model wrote it, so that the prefix cache has its tokens."""
    text, reasoning, calls = [], [], []
    for block in content:
        if block.type == "text":
            text.append(block.get("text", str))
        elif block.type == "thinking":
            reasoning.append(_thinking_text(block))
        elif block.type == "tool_use":
            calls.append((block.get("id", str), block.get("name", str), block.get("input", dict)))
        else:
            raise block.refusal("text, thinking or tool_use")
    return chat_message("assistant", "".join(text), calls, "".join(reasoning), None)


def _thinking_text(block: Block) -> str:
    try:
        return block.get("thinking", str, "") or omitted_thinking(block.get("signature", str, ""))
    except ValueError:
        raise invalid(f"{block.path}.signature", "is damaged; send it as it came") from None


def _result_parts(result: Block) -> list[str | Image]:
    parts: list[str | Image] = []
    for block in result.content():
        if block.type == "tool_reference":
            parts.append(f"The tool {block.get('tool_name', str)} is available.")
        else:
            parts += _parts(block, "text, image, document, search_result or tool_reference")
    # Templates have no flag for a failure, so the text has to say it.
    if result.get("is_error", bool, False) or result.get("status", str, "") == "failed":
        text = parts.pop(0) if parts and isinstance(parts[0], str) else ""
        parts.insert(0, f"Error: {text}")
    return parts


def _plain_text(block: Block, expected: str = "text") -> str:
    if block.type != "text":
        raise block.refusal(expected)
    return block.get("text", str)  # type: ignore[no-any-return]


def _parts(block: Block, expected: str) -> list[str | Image]:
    if block.type == "document":
        return _labelled(block, ("title", "context"), _document_parts(block))
    if block.type == "search_result":
        return _labelled(block, ("title", "source"), map(_plain_text, block.content()))
    return [_text_or_image(block, expected)]


def _text_or_image(block: Block, expected: str = "text or image") -> str | Image:
    if block.type != "image":
        return _plain_text(block, expected)
    source = block.source()
    if source.type == "base64":  # The file itself tells its format, so `media_type` is not read.
        return Image(f"data:;base64,{source.get('data', str)}", block.path)
    if source.type == "url":
        return Image(source.get("url", str), block.path)
    raise source.refusal("base64 or url, as this server stores no files")


def _document_parts(document: Block) -> Iterable[str | Image]:
    source = document.source()
    if source.type == "text":
        return [source.get("data", str)]
    if source.type == "content":
        return map(_text_or_image, source.content())
    raise source.refusal("text or content, as this server reads no PDFs, URLs or files")


def _labelled(
    block: Block, labels: Sequence[str], parts: Iterable[str | Image]
) -> list[str | Image]:
    heading = [f"{name}: {value}" for name in labels if (value := block.get(name, str, ""))]
    return [f"<{block.type}>", *heading, *parts, f"</{block.type}>"]
