"""`Event`, which every API gets back for its requests, and the parts of a reply."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

LOWEST_LOGPROB = -9999.0  # Stands for minus infinity, which JSON cannot express.


class Finish(enum.Enum):
    LENGTH = enum.auto()
    EOS = enum.auto()
    STOP = enum.auto()
    TOOL_CALLS = enum.auto()


PartKind: TypeAlias = Literal["text", "reasoning", "tool_call"]


class Part(NamedTuple):
    """A reply is a sequence of parts, in the order that the model wrote them.

    In an event it is a delta, which either starts a part or adds text to the one before it.
    """

    kind: PartKind
    text: str  # for a tool call, the JSON of its arguments
    number: int = 0  # a tool call's index among the reply's calls
    id: str | None = None  # Only a tool call's first delta has an id and a name.
    name: str | None = None

    def continues(self, previous: "Part | None") -> bool:
        """Whether this delta adds to the part that the delta before it belongs to."""
        return previous is not None and self.kind == previous.kind and self.id is None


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
    text: str  # the answer's text that can be sent now, which may lag behind the token
    token: Token | None
    offset: int  # where the token starts in the reply's text, in characters
    prompt: Sequence[Token]  # the prompt's logprobs, in the first event and only if asked for
    finish: Finish | None  # set in a choice's last event
    parts: Sequence[Part] = ()  # empty if there is nothing but `text`; see `deltas`
    cost: int = 1  # the sum of `Token.cost` over `token` and `prompt`
    rendered_bytes: int = 0  # its estimated size in the most verbose API, without `prompt`
    stop_string: str | None = None  # the one that ended the reply
    is_first: bool = False  # among its choice's events, including those that were replayed

    @property
    def deltas(self) -> Sequence[Part]:
        """All that this event adds to the reply, in order."""
        return self.parts or ([Part("text", self.text)] if self.text else ())


class Usage(NamedTuple):
    """One choice's token counts."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # prompt tokens that were found in the prefix cache
    reasoning_tokens: int  # completion tokens that were reasoning


def merge_parts(events: Iterable[Event]) -> list[Part]:
    """Joins the events' deltas into whole parts."""
    groups: list[tuple[Part, list[str]]] = []
    for event in events:
        for delta in event.deltas:
            if not (groups and delta.continues(groups[-1][0])):
                groups.append((delta, []))
            groups[-1][1].append(delta.text)
    return [first._replace(text="".join(texts)) for first, texts in groups]


def text_of(parts: Iterable[Part], kind: PartKind) -> str:
    return "".join([part.text for part in parts if part.kind == kind])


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
