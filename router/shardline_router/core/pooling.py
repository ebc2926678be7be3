"""What every API asks of a model that pools, and what it gets back.

Such a model reads a whole input in one forward pass, and gives one row of numbers for it: an
embedding, or a classifier's scores. A reranker is a classifier with one label, which reads pairs.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

MAX_INPUTS = 2048  # in one call, as on OpenAI's API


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
    priority: int = 0  # a lower value runs first


@dataclass(frozen=True)
class EmbedRequest(PoolRequest):
    inputs: Sequence[str | list[int]]  # Token ids get no prompt, and no special tokens.
    dimensions: int | None = None  # keeps this many leading numbers, before normalizing
    normalize: bool | None = None  # None leaves it to the checkpoint
    add_special_tokens: bool = True


@dataclass(frozen=True)
class RerankRequest(PoolRequest):
    query: str
    documents: Sequence[str]
    top_n: int | None = None  # None or 0 for all
    raw_scores: bool = False  # the logits, without the checkpoint's activation
    max_document_tokens: int | None = None  # cuts each document to this, whatever `truncate` is


@dataclass(frozen=True)
class ClassifyRequest(PoolRequest):
    inputs: Sequence[str | Pair]
    raw_scores: bool = False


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
