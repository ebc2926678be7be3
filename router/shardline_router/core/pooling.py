"""What every API asks of a model that pools, and what it gets back.

Such a model reads a whole input in one forward pass, and gives one row of numbers for it: an
embedding, or a classifier's scores. A reranker is a classifier with one label, which reads pairs.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

MAX_INPUTS = 2048  # in one call, as on OpenAI's API
EMPTY = "must not be empty"  # the reason for which a call without inputs is refused


class Pair(NamedTuple):
    """Two texts that a classifier reads together."""

    first: str
    second: str


@dataclass(frozen=True, kw_only=True)
class PoolRequest:
    """The settings that all pooling calls have. Errors use these classes' names for the fields."""

    truncate: bool = False  # cuts an input that is too long, which is otherwise refused
    truncation_side: Literal["left", "right"] = "right"  # the end that loses tokens
    max_tokens: int | None = None  # a lower limit than the model's, special tokens included
    prompt_name: str | None = None  # one of the checkpoint's prompts; None for its default one
    preferred_prompts: Sequence[str] = ()  # names to try before the default, if no name is given
    prompt: str | None = None  # a text to use in place of any of those
    add_special_tokens: bool = True
    priority: int = 0  # a lower value runs first


@dataclass(frozen=True)
class EmbedRequest(PoolRequest):
    inputs: Sequence[str | list[int]]  # Token ids get no prompt, and must have the special tokens.
    dimensions: int | None = None  # keeps this many leading numbers, before normalizing
    normalize: bool | None = None  # None leaves it to the checkpoint


@dataclass(frozen=True, kw_only=True)
class ScoreRequest(PoolRequest):
    """By default a score is a logit after the checkpoint's activation, which may be none."""

    raw_scores: bool = False  # gives the logits
    probabilities: bool = (
        False  # applies a sigmoid or a softmax if the checkpoint has no activation
    )


@dataclass(frozen=True)
class RerankRequest(ScoreRequest):
    query: str
    documents: Sequence[str]
    top_n: int | None = None  # None or 0 for all
    # These cut the texts whatever `truncate` is. None or 0 leaves them whole.
    max_query_tokens: int | None = None
    max_document_tokens: int | None = None


@dataclass(frozen=True)
class ClassifyRequest(ScoreRequest):
    inputs: Sequence[str | Pair]


class Embeddings(NamedTuple):
    vectors: "list[array[float]]"  # float32, in the order of the inputs
    prompt_tokens: int


class Ranked(NamedTuple):
    document: int  # its index in the request
    score: float


class Ranking(NamedTuple):
    results: list[Ranked]  # the best first
    prompt_tokens: int


class Classification(NamedTuple):
    labels: Sequence[str]
    scores: list[list[float]]  # for each input, in the order of `labels`
    prompt_tokens: int
