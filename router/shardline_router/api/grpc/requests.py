"""Turns gRPC messages into `Request`s."""

import dataclasses
from typing import Any

from shardline_proto import generation_pb2 as pb
from shardline_router.api.translation import json_object, schema_constraint
from shardline_router.core import limits, request
from shardline_router.core.errors import invalid
from shardline_router.core.request import (
    AdapterUse,
    Chat,
    ChoiceCounts,
    Constraint,
    InfillPrompt,
    Input,
    Request,
    ToolChoice,
)

_SETTINGS = {field.name for field in dataclasses.fields(Request)}
_TOOL_CHOICES = {
    pb.TOOL_CHOICE_AUTO: ToolChoice.AUTO,
    pb.TOOL_CHOICE_NONE: ToolChoice.NONE,
    pb.TOOL_CHOICE_REQUIRED: ToolChoice.REQUIRED,
}


def counts(message: pb.GenerateRequest) -> ChoiceCounts:
    n = message.n if message.HasField("n") else 1
    inputs = len(message.inputs.inputs) if message.HasField("inputs") else 1
    return ChoiceCounts(inputs, n, message.best_of if message.HasField("best_of") else n)


def requests(message: pb.GenerateRequest, model_adapters: list[AdapterUse]) -> list[Request]:
    # Only the fields that are set are copied, so that `Request`'s defaults apply to the rest.
    settings = {f.name: value for f, value in message.ListFields() if f.name in _SETTINGS}
    settings |= {
        "stop": list(message.stop),
        "logit_bias": dict(message.logit_bias),
        "constraint": _constraint(message.constraint),
        "adapters": model_adapters + list(map(_adapter_use, message.adapters)),
    }
    suffix = message.suffix if message.HasField("suffix") else None
    given = message.inputs.inputs if message.HasField("inputs") else [message]
    return request.expand_choices(
        [input(item, suffix) for item in given], counts(message).best_of, **settings
    )


def input(message: pb.GenerateRequest | pb.TokenizeRequest | pb.Input, suffix: str | None) -> Input:
    if message.HasField("prompt"):
        return message.prompt if suffix is None else InfillPrompt(message.prompt, suffix)
    if suffix is not None:
        raise invalid("suffix", "needs `prompt` as the input")
    if message.HasField("token_ids"):
        return [id for id in message.token_ids.ids]  # noqa: C416 - list() would hold the GIL
    if not message.HasField("chat"):
        raise invalid("input", "is missing; set `prompt`, `token_ids` or `chat`")
    return _chat(message.chat)


def _adapter_use(use: pb.AdapterUse) -> AdapterUse:
    weight = use.weight if use.HasField("weight") else 1.0
    last = use.last_layer if use.HasField("last_layer") else None
    return AdapterUse(use.name, weight, use.first_layer, last)


def _constraint(message: pb.Constraint) -> Constraint | None:
    match kind := message.WhichOneof("kind"):
        case "json_schema":
            return schema_constraint(message.json_schema, "constraint")
        case "choice":
            return Constraint(kind, list(message.choice.texts))
        case "regex" | "grammar":
            return Constraint(kind, getattr(message, kind))
    return None


def _chat(chat: pb.Chat) -> Chat:
    for field, max_entries in (("messages", limits.MAX_MESSAGES), ("tools", limits.MAX_TOOLS)):
        if len(getattr(chat, field)) > max_entries:
            raise invalid(field, f"may have at most {max_entries} entries")
    if chat.tool_choice not in _TOOL_CHOICES:
        raise invalid("tool_choice", f"has the unknown value {chat.tool_choice}")
    return Chat(
        list(map(_message, chat.messages)),
        chat.add_generation_prompt if chat.HasField("add_generation_prompt") else None,
        chat.continue_final_message,
        json_object(chat.template_variables_json or "{}", "template_variables_json"),
        [
            request.Tool(
                tool.name, tool.description, json_object(tool.parameters_json or "{}", "tools")
            )
            for tool in chat.tools
        ],
        chat.required_tool if chat.HasField("required_tool") else _TOOL_CHOICES[chat.tool_choice],
        chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"),
        chat.separate_reasoning or not chat.HasField("separate_reasoning"),
    )


def _message(message: pb.ChatMessage) -> dict[str, Any]:
    calls = [(call.id, call.name, call.arguments_json) for call in message.tool_calls]
    name = {"name": message.name} if message.name else {}
    return name | request.chat_message(
        message.role, message.content, calls, message.reasoning, message.tool_call_id
    )
