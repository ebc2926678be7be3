"""`Request`, which every API builds from a call."""

import contextlib
import enum
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from shardline_router.core.parsing import load_json


class Tool(NamedTuple):
    name: str
    description: str = ""
    parameters: Mapping[str, Any] | None = None
    strict: bool = False  # whether its schema is enforced even when the model chooses to call it

    @property
    def schema(self) -> Mapping[str, Any]:
        """The JSON schema of its arguments. By default it forbids those that are not listed."""
        given = self.parameters or {"properties": {}}
        closed = {"additionalProperties": False} if "properties" in given else {}
        return {"type": "object", **closed, **given}


class ToolChoice(enum.Enum):
    AUTO = enum.auto()
    NONE = enum.auto()
    REQUIRED = enum.auto()


class Image(NamedTuple):
    """An image in a chat, as the caller sent it. The engine checks and decodes it."""

    source: bytes | str  # the file's bytes, or a URL: `data:`, `http:` or `https:`
    field: str = "messages"  # where the request has it, for errors to name


# A message's content is a list only if it has an image.
Content: TypeAlias = str | list[str | Image]


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)  # passed to the chat template
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice | str = ToolChoice.AUTO  # or a tool's name
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True
    # The model sees all of `tools`, so the prompt stays the same, but may call only these.
    allowed_tools: Collection[str] | None = None
    thinking: bool | None = None  # turns reasoning on or off, if the template has such a switch

    @property
    def usable_tools(self) -> Sequence[Tool]:
        """The tools that `tool_choice` lets the model call."""
        if isinstance(self.tool_choice, str):
            return [tool for tool in self.tools if tool.name == self.tool_choice]
        if self.tool_choice is ToolChoice.NONE:
            return ()
        allowed = self.allowed_tools
        return [tool for tool in self.tools if allowed is None or tool.name in allowed]

    @property
    def images(self) -> list[Image]:
        lists = (parts for m in self.messages if isinstance(parts := m.get("content"), list))
        return [part for parts in lists for part in parts if isinstance(part, Image)]


def chat_message(
    role: str,
    content: str | Sequence[str | Image],
    calls: Sequence[tuple[str, str, str | dict[str, Any]]],
    reasoning: str | None,
    tool_call_id: str | None,
) -> dict[str, Any]:
    """Builds a message for a chat template. Each of `calls` is an id, a name and the arguments.

    Templates test whether a key is present, so empty values are left out. Texts that are next to
    each other in `content` are joined by a line break.
    """
    optional = {
        "tool_calls": [_tool_call(*call) for call in calls],
        "reasoning_content": reasoning,
        "tool_call_id": tool_call_id,
    }
    required = {"role": "system" if role == "developer" else role, "content": _joined(content)}
    return required | {key: value for key, value in optional.items() if value}


def _joined(content: str | Sequence[str | Image]) -> Content:
    if isinstance(content, str):
        return content
    parts: list[Any] = []
    for kind, group in itertools.groupby(content, type):
        run = list(group)
        parts += run if kind is Image else ["\n".join(map(str, run))]
    return parts if Image in map(type, parts) else "".join(parts)


def _tool_call(id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            arguments = load_json(arguments or "{}")
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


class InfillPrompt(NamedTuple):
    """Asks for the text that goes between a prefix and a suffix (fill-in-the-middle)."""

    prefix: str
    suffix: str


Input: TypeAlias = str | list[int] | Chat | InfillPrompt
ConstraintKind: TypeAlias = Literal["json_schema", "regex", "choice", "grammar"]


class AdapterUse(NamedTuple):
    """An adapter that a request names, with its weight and the layers that it applies to."""

    name: str
    weight: float = 1.0
    first_layer: int = 0
    last_layer: int | None = None


class Constraint(NamedTuple):
    kind: ConstraintKind
    value: Any  # a schema as a dict, a list of choices, or text


class Received(NamedTuple):
    """What the caller already has of a reply that it resumes."""

    token_ids: list[int]
    fingerprint: str  # of the model and prompt that they came from; empty if unknown
    cached_tokens: int


@dataclass(frozen=True)
class Request:
    """One choice's input and sampling parameters. The engine validates the values.

    generation.proto documents the fields that it has too. The gRPC API copies those by name.
    """

    input: Input
    add_special_tokens: bool | None = None
    truncate: int | None = None
    priority: int = 0
    constraint: Constraint | None = None
    cache_salt: str = ""  # Only requests with the same salt share cached prefixes.
    bad_words: Sequence[str] = ()
    allowed_token_ids: Sequence[int] = ()  # Empty allows all.
    thinking_token_budget: int | None = None

    max_tokens: int | None = None
    # If at least this many tokens fit after the prompt, a `max_tokens` that passes the context is
    # lowered to fit instead of being refused, as in TGI.
    min_tokens_to_clamp: int | None = None
    min_tokens: int = 0
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop: bool = False
    skip_special_tokens: bool = True

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    relative_frequency: bool = False
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None

    top_logprobs: int = 0
    prompt_logprobs: bool = False
    processed_logprobs: bool = False

    adapters: Sequence[AdapterUse] = ()
    freeze_scalings_after: int | None = None
    scalings: bool = False

    resumable: bool = False  # whether it gets a fingerprint, and tool call ids that follow its seed
    received: Received | None = None


class ChoiceCounts(NamedTuple):
    """How much a call asks for. An API can tell this before it builds any `Request`."""

    num_inputs: int
    n: int  # choices returned for each input
    best_of: int  # choices generated for each input


def expand_choices(
    inputs: Iterable[Input], count: int, seed: int | None = None, **settings: Any
) -> list[Request]:
    """Builds `count` requests for each input. Choice i gets `seed + i`, so that they differ."""
    return [
        Request(input, seed=None if seed is None else seed + i, **settings)
        for input in inputs
        for i in range(count)
    ]
