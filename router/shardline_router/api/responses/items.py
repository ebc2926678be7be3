"""The items of a request's `input`, and their translation to chat messages."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from pydantic import Field

from shardline_router.api.http.body import JsonModel, List, documented
from shardline_router.api.responses.tools import (
    ResponsesTool,
    free_text_arguments,
    function_name,
    offered,
)
from shardline_router.core.errors import excerpt, invalid
from shardline_router.core.limits import MAX_MESSAGES, MAX_TOOLS
from shardline_router.core.request import Image, chat_message

# The types of items that are accepted, with the prefixes of their ids.
ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "additional_tools": "at",
}
_CALLS = ("function_call", "custom_tool_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


class ItemContent(JsonModel):
    type: str = documented("A type of text, or input_image.", "input_text")
    image_url: str | None = documented("For an input_image: a `data:` URL, or an allowed one.")
    detail: str = documented("It is kept, but the model decides an image's size.", "auto")
    text: str | None = None
    refusal: str | None = None


class InputItem(JsonModel):
    type: str | None = documented(
        f"One of {', '.join(ID_PREFIXES)} and item_reference. A message may leave it out."
    )
    id: str | None = documented("For an item_reference: an item of a stored response.")
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | List[ItemContent] = ""
    summary: List[ItemContent] = documented("Stands for reasoning that has no `content`.", [])
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str = ""
    input: str = documented("What a custom tool was called with.", "")
    output: str | List[ItemContent] = ""
    tools: List[ResponsesTool] = Field([], max_length=MAX_TOOLS)

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")


def normalized(item: InputItem, field: str) -> dict[str, Any]:
    """Checks an item, and returns it as it is stored and listed, but for its id."""
    kind = item.kind
    if kind not in ID_PREFIXES:
        raise invalid(f"{field}.type", f"is {excerpt(kind)}; use one of {', '.join(ID_PREFIXES)}")
    common = {"type": kind, "status": "completed"}
    if kind == "message":
        if not item.role:
            raise invalid(f"{field}.role", "is required in a message")
        text = output_text if item.role == "assistant" else _input_text
        content = _parts(item.content, f"{field}.content", text, item.role != "assistant")
        return common | {"role": item.role, "content": content}
    if kind == "reasoning":
        content = _parts(item.content or item.summary, f"{field}.content", reasoning_text, False)
        return common | {"summary": [], "content": content}
    if kind == "additional_tools":
        listed = [tool.echo() for tool in offered(item.tools)]
        return {"type": kind, "role": "developer", "tools": listed}
    common["call_id"] = item.call_id
    if kind in _OUTPUTS:
        parts = _parts(item.output, f"{field}.output", _input_text, True)
        only_text = all("text" in part for part in parts)
        return common | {"output": "\n".join(p["text"] for p in parts) if only_text else parts}
    if not item.name:
        raise invalid(f"{field}.name", "is required in a call")
    common |= {"name": item.name} | ({"namespace": item.namespace} if item.namespace else {})
    if kind == "custom_tool_call":
        return common | {"input": item.input}
    return common | {"arguments": item.arguments}


def _parts(
    content: str | Sequence[ItemContent],
    field: str,
    text_part: Callable[[str], dict[str, Any]],
    takes_images: bool,
) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [text_part(content)]
    parts = []
    for index, part in enumerate(content):
        if part.type == "input_image" and takes_images:
            if part.image_url is None:
                raise invalid(
                    f"{field}.{index}.image_url", "is required, as this server stores no files"
                )
            parts.append({"type": part.type, "image_url": part.image_url, "detail": part.detail})
        elif part.type not in (*_TEXT_TYPES, "refusal"):
            supported = "text and input_image are" if takes_images else "text is"
            raise invalid(
                f"{field}.{index}", f"has the type {excerpt(part.type)}; only {supported} supported"
            )
        elif (text := part.refusal if part.type == "refusal" else part.text) is None:
            raise invalid(f"{field}.{index}.text", "is required")
        else:
            parts.append(text_part(text))
    return parts


def _input_text(text: str) -> dict[str, Any]:
    return {"type": "input_text", "text": text}


def output_text(text: str) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": []}


def reasoning_text(text: str) -> dict[str, Any]:
    return {"type": "reasoning_text", "text": text}


def to_messages(items: Sequence[dict[str, Any]], num_stored: int) -> list[dict[str, Any]]:
    """Translates normalized items, the first `num_stored` of which are from earlier responses.

    All the items of one reply become one message. The template then writes what the model wrote,
    and the next turn finds it in the prefix cache.
    """
    messages, call_ids = [], set()
    fields = {id(item): f"input.{index}" for index, item in enumerate(items[num_stored:])}
    for group in _turns(item for item in items if item["type"] != "additional_tools"):
        first = group[0]
        if _by_assistant(first):
            calls = [_call(item) for item in group if item["type"] in _CALLS]
            call_ids |= {id for id, _, _ in calls}
            text, reasoning = _text(group, "message"), _text(group, "reasoning")
            # Reasoning that was only encrypted, by another server, leaves nothing to say.
            if calls or reasoning or any(item["type"] == "message" for item in group):
                messages.append(chat_message("assistant", text, calls, reasoning, None))
        elif first["type"] == "message":
            content = _content(first, "content", fields.get(id(first)))
            messages.append(chat_message(first["role"], content, [], None, None))
        elif first["call_id"] and first["call_id"] not in call_ids:
            raise invalid(
                "input",
                f"has an output for the call_id {excerpt(first['call_id'])}, but no such call "
                "before it; send the call too, or `previous_response_id`",
            )
        else:
            content = _content(first, "output", fields.get(id(first)))
            messages.append(chat_message("tool", content, [], None, first["call_id"]))
    if len(messages) > MAX_MESSAGES:
        raise invalid("input", f"may make at most {MAX_MESSAGES} messages, history included")
    return messages


def _turns(items: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """Groups the items of each reply. A reply never has two messages in a row."""
    group: list[dict[str, Any]] = []
    for item in items:
        if group and not (
            _by_assistant(item)
            and _by_assistant(group[-1])
            and not item["type"] == group[-1]["type"] == "message"
        ):
            yield group
            group = []
        group.append(item)
    if group:
        yield group


def _by_assistant(item: dict[str, Any]) -> bool:
    return item["type"] in ("reasoning", *_CALLS) or item.get("role") == "assistant"


def _text(items: Iterable[dict[str, Any]], kind: str) -> str:
    contents = (item["content"] for item in items if item["type"] == kind)
    return "".join("\n".join(part["text"] for part in content) for content in contents)


def _content(item: dict[str, Any], key: str, field: str | None) -> str | list[str | Image]:
    """`field` is the item's place in the request, unless it is a stored one."""
    if isinstance(parts := item[key], str):
        return parts
    return [
        part["text"]
        if "text" in part
        else Image(part["image_url"], f"{field}.{key}.{at}" if field else "previous_response_id")
        for at, part in enumerate(parts)
    ]


def _call(item: dict[str, Any]) -> tuple[str, str, str | dict[str, Any]]:
    custom = item["type"] == "custom_tool_call"
    arguments = free_text_arguments(item["input"]) if custom else item["arguments"]
    return item["call_id"], function_name(item["name"], item.get("namespace")), arguments
