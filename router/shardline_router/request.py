"""What every API turns a call into, and what it gets back. generation.proto explains the fields."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)


class Gap(NamedTuple):
    """Asks for what goes between two texts."""

    prefix: str
    suffix: str


Input: TypeAlias = str | list[int] | Chat | Gap


class AdapterUse(NamedTuple):
    name: str
    weight: float = 1.0
    first_layer: int = 0
    last_layer: int | None = None


@dataclass(frozen=True)
class Request:
    input: Input
    add_special_tokens: bool | None = None

    max_tokens: int | None = None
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
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None

    top_logprobs: int = 0
    prompt_logprobs: bool = False

    adapters: Sequence[AdapterUse] = ()
    freeze_scalings_after: int | None = None
    scalings: bool = False


class Finish(enum.Enum):
    LENGTH = enum.auto()
    EOS = enum.auto()
    STOP = enum.auto()


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()
    scalings: Sequence[float] = ()


class Event(NamedTuple):
    """One generated token. A request with max_tokens 0 has one event, without a token."""

    choice: int  # which of the job's requests
    text: str
    token: Token | None
    offset: int  # where the token starts in the reply's text
    prompt: Sequence[Token]  # in the first event, if asked for
    finish: Finish | None

    @property
    def size(self) -> int:
        """About how many tokens it lists, which is what rendering it costs."""
        return sum(
            1 + len(token.top) + len(token.scalings) // 16
            for token in (*self.prompt, self.token)
            if token
        )
