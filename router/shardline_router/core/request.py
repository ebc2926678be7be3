"""What every API turns a call into, and what it gets back. generation.proto explains the fields."""

import contextlib
import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeAlias

from shardline_router.core.parsing import load_json

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Tool(NamedTuple):
    name: str
    description: str = ""
    parameters: Mapping[str, Any] | None = None

    @property
    def schema(self) -> Mapping[str, Any]:
        """For its arguments. No function expects one that it does not list."""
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
    variables: Mapping[str, Any] = field(default_factory=dict)
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice | str = ToolChoice.AUTO  # or a tool's name
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True

    @property
    def usable_tools(self) -> Sequence[Tool]:
        if isinstance(self.tool_choice, str):
            return [tool for tool in self.tools if tool.name == self.tool_choice]
        return () if self.tool_choice is ToolChoice.NONE else self.tools


def message(
    role: str,
    content: str,
    calls: Sequence[tuple[str, str, str | dict[str, Any]]],
    reasoning: str | None,
    tool_call_id: str | None,
) -> dict[str, Any]:
    """As templates expect it. They test whether a key is there, so empty ones are left out."""
    more = {
        "tool_calls": [_past_call(*call) for call in calls],
        "reasoning_content": reasoning,
        "tool_call_id": tool_call_id,
    }
    own = {"role": "system" if role == "developer" else role, "content": content}
    return own | {key: value for key, value in more.items() if value}


def _past_call(id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            arguments = load_json(arguments or "{}")
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


class InfillPrompt(NamedTuple):
    """Asks for what goes between two texts."""

    prefix: str
    suffix: str


Input: TypeAlias = str | list[int] | Chat | InfillPrompt
ConstraintKind: TypeAlias = Literal["json_schema", "regex", "choice", "grammar"]


class AdapterUse(NamedTuple):
    name: str
    weight: float = 1.0
    first_layer: int = 0
    last_layer: int | None = None


class Constraint(NamedTuple):
    kind: ConstraintKind
    value: Any  # a schema as a dict, a list of choices, or text


@dataclass(frozen=True)
class Request:
    input: Input
    add_special_tokens: bool | None = None
    truncate: int | None = None
    priority: int = 0
    constraint: Constraint | None = None

    max_tokens: int | None = None
    tokens_assured: int | None = None  # if this many fit, max_tokens may pass the context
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


def choices(
    inputs: Iterable[Input], count: int, seed: int | None = None, **settings: Any
) -> list[Request]:
    """`count` for each input. A seed counts up by choice, or they would all be alike."""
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
    """A tool call, or more of its arguments. Only a call's first piece has an id and a name."""

    number: int
    arguments: str
    id: str | None = None
    name: str | None = None


@dataclass(slots=True)
class Token:
    id: int
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()
    scalings: Sequence[float] = ()

    @property
    def size(self) -> int:
        """About how many tokens it lists, which is what rendering it costs."""
        return 1 + len(self.top) + len(self.scalings) // 4


@dataclass(slots=True)
class Event:
    """One generated token. A request with max_tokens 0 has one event, without a token."""

    choice: int  # which of the job's requests
    text: str
    token: Token | None
    offset: int  # where the token starts in the reply's text
    prompt: Sequence[Token]  # in the first event, if asked for
    finish: Finish | None
    reasoning: str = ""
    calls: Sequence[ToolCallDelta] = ()
    size: int = 1  # of its token and its prompt's tokens together
    rendered_bytes: int = 0  # an estimate for the wordiest API, less the prompt's tokens


class Usage(NamedTuple):
    """One choice's token counts."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # prompt tokens that were found in the prefix cache


def joined_calls(events: Iterable[Event]) -> list[ToolCallDelta]:
    """One piece for each call."""
    pieces = groupby((piece for event in events for piece in event.calls), lambda p: p.number)
    return [
        own[0]._replace(arguments="".join(piece.arguments for piece in own))
        for own in (list(group) for _, group in pieces)
    ]


def best_first(replies: list[Sequence[Event]], best_of: int, n: int) -> list[Sequence[Event]]:
    """Of each `best_of` replies in turn, the `n` likeliest. Where all stay, so does their order."""
    if best_of == n:
        return replies
    return [
        events
        for first in range(0, len(replies), best_of)
        for events in sorted(replies[first : first + best_of], key=loss)[:n]
    ]


def loss(events: Sequence[Event]) -> float:
    """Minus the mean logprob."""
    return -sum(event.token.logprob or 0 for event in events if event.token) / len(events)
