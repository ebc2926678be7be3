"""Turns gRPC messages into `Request`s."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from shardline_proto import generation_pb2 as pb
from shardline_router.api.translation import json_object, schema_constraint
from shardline_router.core import limits, request
from shardline_router.core.errors import RequestError, excerpt, invalid, naming_input
from shardline_router.core.request import (
    AdapterUse,
    Chat,
    ChoiceCounts,
    Constraint,
    Image,
    InfillPrompt,
    Input,
    Received,
    Request,
    ToolChoice,
)

_SETTINGS = {field.name for field in dataclasses.fields(Request)}
_INPUT_FIELDS = {"prompt", "token_ids", "messages"}
_MAX_ENTRIES = {
    "messages": limits.MAX_MESSAGES,
    "tools": limits.MAX_TOOLS,
    "allowed_tools": limits.MAX_TOOLS,
}
_TOOL_CHOICES = {
    pb.TOOL_CHOICE_AUTO: ToolChoice.AUTO,
    pb.TOOL_CHOICE_NONE: ToolChoice.NONE,
    pb.TOOL_CHOICE_REQUIRED: ToolChoice.REQUIRED,
}


def counts(message: pb.GenerateRequest) -> ChoiceCounts:
    n = message.n if message.HasField("n") else 1
    inputs = len(message.inputs.inputs) if message.HasField("inputs") else 1
    return ChoiceCounts(inputs, n, message.best_of if message.HasField("best_of") else n)


def requests(
    message: pb.GenerateRequest,
    model_adapters: list[AdapterUse],
    stream: bool = False,
    received: Sequence[pb.Received] = (),
) -> list[Request]:
    # Only the fields that are set are copied, so that `Request`'s defaults apply to the rest.
    settings = {f.name: value for f, value in message.ListFields() if f.name in _SETTINGS}
    settings |= {
        "stop": list(message.stop),
        "bad_words": list(message.bad_words),
        "allowed_token_ids": token_ids(message.allowed_token_ids),
        "logit_bias": dict(message.logit_bias),
        "constraint": _constraint(message.constraint),
        "adapters": model_adapters + list(map(_adapter_use, message.adapters)),
        "resumable": stream,
    }
    suffix = message.suffix if message.HasField("suffix") else None
    inputs = [] if message.HasField("inputs") else [input(message, suffix)]
    for index, item in enumerate(message.inputs.inputs):
        with naming_input(index):
            inputs.append(input(item, suffix))
    choices = request.expand_choices(inputs, counts(message).best_of, **settings)
    for entry in received:
        if not 0 <= entry.choice < len(choices):
            reason = f"must be from 0 to {len(choices) - 1}, not {entry.choice}"
            raise invalid("received.choice", reason)
        choices[entry.choice] = _resumed(choices[entry.choice], entry)
    return choices


def _resumed(choice: Request, entry: pb.Received) -> Request:
    if choice.received:
        raise invalid("received.choice", f"is {entry.choice} twice; give one entry for each choice")
    seed = entry.seed if entry.HasField("seed") else choice.seed
    if seed is None:
        raise invalid(
            "received.seed", f"is missing for choice {entry.choice}; its first message has it"
        )
    if choice.seed is not None and (seed - choice.seed) % 2**64:
        raise invalid(
            "received.seed",
            f"is {seed} for choice {entry.choice}, but the request gives it {choice.seed}",
        )
    received = Received(token_ids(entry.token_ids), entry.fingerprint, entry.cached_tokens)
    return dataclasses.replace(choice, seed=seed, received=received)


@contextlib.contextmanager
def blaming_inputs(message: pb.GenerateRequest) -> Iterator[None]:
    """Makes an error about one entry of `inputs` name that field, and the entry's index."""
    try:
        yield
    except RequestError as error:
        index = error.index
        if len(message.inputs.inputs) == 1 and error.field in _INPUT_FIELDS:
            index = 0  # The engine gives an index only if there are several inputs.
        if index is None:
            raise
        cause = RequestError(error.kind, error.reason, error.field)
        raise RequestError(
            error.kind, f"is refused: {cause}", "inputs", error.context_overflow, index
        ) from None


def input(message: pb.GenerateRequest | pb.TokenizeRequest | pb.Input, suffix: str | None) -> Input:
    if message.HasField("prompt"):
        return message.prompt if suffix is None else InfillPrompt(message.prompt, suffix)
    if suffix is not None:
        raise invalid("suffix", "needs `prompt` as the input")
    if message.HasField("token_ids"):
        return token_ids(message.token_ids.ids)
    if not message.HasField("chat"):
        raise invalid("input", "is missing; set `prompt`, `token_ids` or `chat`")
    return _chat(message.chat)


def token_ids(ids: Iterable[int]) -> list[int]:
    return [id for id in ids]  # noqa: C416 - list() would hold the GIL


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
    for field, max_entries in _MAX_ENTRIES.items():
        if len(getattr(chat, field)) > max_entries:
            raise invalid(field, f"may have at most {max_entries} entries")
    # The engine checks this too, but would name `tool_choice`, where OpenAI's API has the list.
    if unknown := set(chat.allowed_tools) - {tool.name for tool in chat.tools}:
        raise invalid("allowed_tools", f"names {excerpt(min(unknown))}, which is not in `tools`")
    if chat.tool_choice not in _TOOL_CHOICES:
        raise invalid("tool_choice", f"has the unknown value {chat.tool_choice}")
    return Chat(
        list(map(_message, chat.messages)),
        chat.add_generation_prompt if chat.HasField("add_generation_prompt") else None,
        chat.continue_final_message,
        json_object(chat.template_variables_json or "{}", "template_variables_json"),
        list(map(_tool, chat.tools)),
        chat.required_tool if chat.HasField("required_tool") else _TOOL_CHOICES[chat.tool_choice],
        chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"),
        chat.separate_reasoning or not chat.HasField("separate_reasoning"),
        allowed_tools=list(chat.allowed_tools) or None,
        thinking=chat.thinking if chat.HasField("thinking") else None,
    )


def _tool(tool: pb.Tool) -> request.Tool:
    parameters = json_object(tool.parameters_json or "{}", "tools")
    return request.Tool(tool.name, tool.description, parameters, tool.strict)


def _image(image: pb.Image) -> Image:
    if not (source := image.data or image.url):
        raise invalid("messages", "has an image with neither `data` nor `url`")
    return Image(source)


def _message(message: pb.ChatMessage) -> dict[str, Any]:
    if message.content and message.parts:
        raise invalid("messages", "may each have `content` or `parts`, but not both")
    texts, reasoning, calls = [message.content], [message.reasoning], list(message.tool_calls)
    content: list[str | Image] = []  # all that comes before `texts`
    previous = None
    for part in message.parts:
        match kind := part.WhichOneof("kind"):
            case "text":
                texts.append("\n" + part.text if previous == kind else part.text)
            case "reasoning":
                reasoning.append(part.reasoning)
            case "tool_call":
                calls.append(part.tool_call)
            case "image":
                content += *filter(None, ["".join(texts)]), _image(part.image)
                texts = []
            case _:
                raise invalid(
                    "messages", "may only have parts of text, an image, reasoning or a tool call"
                )
        previous = kind
    name = {"name": message.name} if message.name else {}
    return name | request.chat_message(
        message.role,
        [*content, *filter(None, ["".join(texts)])],
        [(call.id, call.name, call.arguments_json) for call in calls],
        "".join(reasoning),
        message.tool_call_id,
    )
