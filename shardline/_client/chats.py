"""Turns messages and tools into a `Chat`. They may be in OpenAI's form or in the proto's."""

import json
from collections.abc import Mapping
from typing import Any

from shardline._client import images
from shardline._client.errors import excerpt, invalid, must_be
from shardline._client.fields import (
    as_dict,
    build,
    convert_each,
    json_text,
    schema_text,
    set_field,
)
from shardline_proto import generation_pb2 as pb

_TOOL_CHOICES = {
    "auto": pb.TOOL_CHOICE_AUTO,
    "none": pb.TOOL_CHOICE_NONE,
    "required": pb.TOOL_CHOICE_REQUIRED,
}
_TEXT_TYPES = ("text", "input_text", "output_text")
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # OpenAI's, Anthropic's and MCP's
# Other APIs have these keys, and none of them is meant for the model.
_IGNORED_KEYS = (
    "annotations", "cache_control", "parsed", "parsed_arguments",
    "title", "icons", "outputSchema", "execution", "_meta",
)  # fmt: skip


def settings(options: Mapping[str, Any]) -> pb.Chat:
    """Builds a chat without messages from `ChatOptions`, none of which is None."""
    fields = dict(options)
    fields["tools"] = convert_each(_tool, fields.get("tools"), "tools")
    if "template_variables" in fields:
        variables = fields.pop("template_variables")
        if not isinstance(variables, Mapping):
            raise must_be("template_variables", "a dict", variables)
        fields["template_variables_json"] = json_text(variables, "template_variables")
    choice = fields.pop("tool_choice", None)
    chat = build(pb.Chat, fields)
    if choice is not None:
        _set_tool_choice(chat, choice)
    if "allowed_tools" in fields and not chat.allowed_tools:
        # The proto reads an empty list as all tools, which is the opposite of what was meant.
        raise invalid("allowed_tools", 'is empty; to allow no call, use tool_choice="none"')
    return chat


def _set_tool_choice(chat: pb.Chat, choice: Any) -> None:
    if isinstance(choice, Mapping) and (name := _function(choice, "tool_choice").get("name")):
        set_field(chat, "required_tool", name, "tool_choice")
    elif isinstance(choice, str) and choice not in _TOOL_CHOICES:
        set_field(chat, "required_tool", choice, "tool_choice")
    elif isinstance(choice, str):
        chat.tool_choice = _TOOL_CHOICES[choice]
    elif type(choice) is int and choice in _TOOL_CHOICES.values():
        set_field(chat, "tool_choice", choice, "tool_choice")
    else:
        raise must_be("tool_choice", '"auto", "none", "required" or a tool\'s name', choice)


def _tool(value: Any, path: str) -> pb.Tool:
    if isinstance(value, pb.Tool):
        return value
    if isinstance(value, type):
        # The schema has the class's own docstring, where `__doc__` may have none or a parent's.
        schema = json.loads(schema_text(value, path))
        description = schema.pop("description", None)
        value = {"name": value.__name__, "description": description, "parameters": schema}
    fields = _function(value, path)
    for key in _SCHEMA_KEYS:
        if key in fields:
            fields["parameters_json"] = schema_text(fields.pop(key), f"{path}.{key}")
    return build(pb.Tool, fields, path)


def message(value: Any, path: str) -> pb.ChatMessage:
    if isinstance(value, pb.ChatMessage):
        return value
    if isinstance(value, pb.GenerateResponse):
        # Older servers do not fill `parts`, but every server fills these.
        return pb.ChatMessage(
            role="assistant",
            content=value.text,
            reasoning=value.reasoning,
            tool_calls=value.tool_calls,
        )
    fields = _known_fields(value, path)
    if "reasoning_content" in fields:
        fields.setdefault("reasoning", fields.pop("reasoning_content"))
    if isinstance(fields.get("content", ""), str | bytes):
        fields["parts"] = convert_each(_part, fields.get("parts"), f"{path}.parts")
    elif isinstance(content := fields.pop("content"), list | tuple) and "parts" not in fields:
        fields["parts"] = convert_each(_part, content, f"{path}.content")
    else:
        raise must_be(f"{path}.content", "a string or a list of parts", content)
    fields["tool_calls"] = convert_each(_call, fields.get("tool_calls"), f"{path}.tool_calls")
    return build(pb.ChatMessage, fields, path)


def _part(value: Any, path: str) -> pb.Part:
    if isinstance(value, pb.Part):
        return value
    if images.is_image(value):
        return pb.Part(image=images.image(value, path))
    fields = {"text": value} if isinstance(value, str) else _known_fields(value, path)
    kind = fields.pop("type", "image" if "image" in fields else "text")
    if not (isinstance(kind, str) and kind in _TEXT_TYPES + images.PART_TYPES):
        raise invalid(path, f'has the type {excerpt(kind)}, but must be "text" or "image_url"')
    if kind in images.PART_TYPES:
        return pb.Part(image=images.of_part(fields, path))
    if "tool_call" in fields:
        fields["tool_call"] = _call(fields["tool_call"], f"{path}.tool_call")
    return build(pb.Part, fields, path)


def _call(value: Any, path: str) -> pb.ToolCall:
    if isinstance(value, pb.ToolCall):
        return value
    fields = _function(value, path)
    if "arguments" in fields:
        fields["arguments_json"] = json_text(fields.pop("arguments"), f"{path}.arguments")
    return build(pb.ToolCall, fields, path)


def _function(value: Any, path: str) -> dict[Any, Any]:
    """Flattens OpenAI's `{"type": "function", "function": {...}}`. A flat dict stays as it is."""
    fields = _known_fields(value, path)
    kind = fields.pop("type", "function")
    if not (isinstance(kind, str) and kind == "function"):
        raise invalid(path, f'has the type {excerpt(kind)}, but only "function" is supported')
    nested = _known_fields(fields.pop("function", {}), f"{path}.function")
    return fields | nested


def _known_fields(value: Any, path: str) -> dict[Any, Any]:
    return {key: entry for key, entry in as_dict(value, path).items() if key not in _IGNORED_KEYS}
