"""Turns a call's arguments into its request message."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardline._client import chats
from shardline._client.errors import invalid, must_be, naming_input
from shardline._client.fields import (
    as_dict,
    as_list,
    build,
    convert_each,
    is_model,
    schema_text,
    set_field,
    unknown,
)
from shardline._client.options import ChatOptions, Options, TokenizeOptions
from shardline_proto import generation_pb2 as pb

_ONE_INPUT = "text, a list of token ids or a list of messages"


def generate(input: Any, options: Mapping[str, Any]) -> pb.GenerateRequest:
    fields = _fields(input, options, Options, pb.GenerateRequest)
    if "json_schema" in fields:
        if "constraint" in fields:
            raise invalid("json_schema", "is a second constraint, beside `constraint`; give one")
        schema = schema_text(fields.pop("json_schema"), "json_schema")
        fields["constraint"] = pb.Constraint(json_schema=schema)
    elif "constraint" in fields:
        fields["constraint"] = _constraint(fields["constraint"])
    fields["adapters"] = convert_each(_adapter, fields.get("adapters"), "adapters")
    return build(pb.GenerateRequest, fields)


def tokenize(input: Any, options: Mapping[str, Any]) -> pb.TokenizeRequest:
    fields = _fields(input, options, TokenizeOptions, pb.TokenizeRequest)
    if "inputs" in fields:
        raise invalid("input", f"must be one input, as {_ONE_INPUT}; tokenize each separately")
    return build(pb.TokenizeRequest, fields)


def _fields(input: Any, options: Mapping[str, Any], known: Any, request: Any) -> dict[str, Any]:
    """Returns the input's field, with the chat's options inside it, and the other options."""
    for name in options:
        if name not in known.__annotations__ and name not in request.DESCRIPTOR.fields_by_name:
            raise unknown(name, known.__annotations__, "")
    given = {name: value for name, value in options.items() if value is not None}
    for_chats = {name: given.pop(name) for name in ChatOptions.__annotations__ if name in given}
    inputs, is_batch = _inputs(input)
    if for_chats:
        if not all(item.HasField("chat") for item in inputs):
            raise invalid(next(iter(for_chats)), "needs a list of messages as the input")
        settings = chats.settings(for_chats)
        for item in inputs:
            item.chat.MergeFrom(settings)
    if is_batch:
        return {"inputs": pb.Inputs(inputs=inputs)} | given
    return {field.name: value for field, value in inputs[0].ListFields()} | given


def _inputs(input: Any) -> tuple[list[pb.Input], bool]:
    """Returns copies that the caller may change, and whether they came as a list of inputs."""
    if isinstance(input, pb.Inputs):
        return list(pb.Inputs(inputs=input.inputs).inputs), True
    if not isinstance(input, str | pb.Chat):
        input = as_list(input, "input", f"{_ONE_INPUT}, or a list of those")
        if input and is_input(input[0]):
            return [_batch_entry(item, index) for index, item in enumerate(input)], True
    return [_input(input, "input")], False


def is_input(value: object) -> bool:
    """Tells the first of several inputs from a token id or a message."""
    return isinstance(value, Sequence | pb.Chat) or getattr(value, "ndim", 0) > 0


def _batch_entry(value: Any, index: int) -> pb.Input:
    with naming_input(index):
        return _input(value, f"input[{index}]")


def _input(value: Any, path: str) -> pb.Input:
    if isinstance(value, pb.Chat):
        return pb.Input(chat=value)
    input = pb.Input()
    if isinstance(value, str):
        set_field(input, "prompt", value, path)
        return input
    entries = as_list(value, path, _ONE_INPUT)
    if entries and _is_message(entries[0]):
        input.chat.messages.extend(convert_each(chats.message, entries, path))
    else:
        input.token_ids.SetInParent()
        set_field(input.token_ids, "ids", entries, path)
    return input


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping | pb.ChatMessage | pb.GenerateResponse) or is_model(value)


def _constraint(value: Any) -> pb.Constraint:
    if isinstance(value, pb.Constraint):
        return value
    if not isinstance(value, Mapping):
        raise must_be("constraint", "a dict with json_schema, regex, choice or grammar", value)
    fields = as_dict(value, "constraint")
    if "json_schema" in fields:
        fields["json_schema"] = schema_text(fields["json_schema"], "constraint.json_schema")
    if not isinstance(choice := fields.get("choice"), Mapping | pb.Texts | None):
        fields["choice"] = texts = pb.Texts()
        set_field(texts, "texts", choice, "constraint.choice")
    return build(pb.Constraint, fields, "constraint")


def _adapter(value: Any, path: str) -> pb.AdapterUse:
    if isinstance(value, pb.AdapterUse):
        return value
    return build(pb.AdapterUse, as_dict(value, path), path)
