"""`Request`, which every API builds from a call, and `Event`, which it gets back."""

import contextlib
import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeAlias

from shardline_router.core.parsing import load_json

LOWEST_LOGPROB = -9999.0  # Stands for minus infinity, which JSON cannot express.


class Tool(NamedTuple):
    name: str
    description: str = ""
    parameters: Mapping[str, Any] | None = None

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

    @property
    def usable_tools(self) -> Sequence[Tool]:
        """The tools that `tool_choice` lets the model call."""
        if isinstance(self.tool_choice, str):
            return [tool for tool in self.tools if tool.name == self.tool_choice]
        return () if self.tool_choice is ToolChoice.NONE else self.tools


def chat_message(
    role: str,
    content: str,
    calls: Sequence[tuple[str, str, str | dict[str, Any]]],
    reasoning: str | None,
    tool_call_id: str | None,
) -> dict[str, Any]:
    """Builds a message for a chat template. Each of `calls` is an id, a name and the arguments.

    Templates test whether a key is present, so empty values are left out.
    """
    optional = {
        "tool_calls": [_tool_call(*call) for call in calls],
        "reasoning_content": reasoning,
        "tool_call_id": tool_call_id,
    }
    required = {"role": "system" if role == "developer" else role, "content": content}
    return required | {key: value for key, value in optional.items() if value}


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


class Finish(enum.Enum):
    LENGTH = enum.auto()
    EOS = enum.auto()
    STOP = enum.auto()
    TOOL_CALLS = enum.auto()


class ToolCallDelta(NamedTuple):
    """A tool call, or more of its arguments. Only a call's first delta has an id and a name."""

    number: int  # the call's index in the reply
    arguments: str
    id: str | None = None
    name: str | None = None


@dataclass(slots=True)
class Token:
    id: int
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()  # the top logprobs, each with its token id
    scalings: Sequence[float] = ()  # an X-LoRA's, one for each module and expert

    @property
    def cost(self) -> int:
        """The work of rendering it, counted in list entries like a token or a top logprob."""
        return 1 + len(self.top) + len(self.scalings) // 4


@dataclass(slots=True)
class Event:
    """One generated token. A request with max_tokens 0 has one event, without a token."""

    choice: int  # the index of its request in the job
    text: str  # the text that can be sent now, which may lag behind the token
    token: Token | None
    offset: int  # where the token starts in the reply's text, in characters
    prompt: Sequence[Token]  # the prompt's logprobs, in the first event and only if asked for
    finish: Finish | None  # set in a choice's last event
    reasoning: str = ""
    calls: Sequence[ToolCallDelta] = ()
    cost: int = 1  # the sum of `Token.cost` over `token` and `prompt`
    rendered_bytes: int = 0  # its estimated size in the most verbose API, without `prompt`


class Usage(NamedTuple):
    """One choice's token counts."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # prompt tokens that were found in the prefix cache


def merge_tool_calls(events: Iterable[Event]) -> list[ToolCallDelta]:
    """Merges the events' deltas into one for each tool call."""
    deltas = (delta for event in events for delta in event.calls)
    calls = (list(group) for _, group in groupby(deltas, lambda delta: delta.number))
    return [
        call[0]._replace(arguments="".join(delta.arguments for delta in call)) for call in calls
    ]


def select_best(replies: list[Sequence[Event]], best_of: int, n: int) -> list[Sequence[Event]]:
    """Keeps each input's `n` likeliest of `best_of` replies. It sorts only if it drops some."""
    if best_of == n:
        return replies
    return [
        events
        for first in range(0, len(replies), best_of)
        for events in sorted(replies[first : first + best_of], key=mean_negative_logprob)[:n]
    ]


def mean_negative_logprob(events: Sequence[Event]) -> float:
    return -sum(event.token.logprob or 0 for event in events if event.token) / len(events)
