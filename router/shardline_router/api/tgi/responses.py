"""TGI's response types, which also appear in the OpenAPI document."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict  # the one that pydantic reads on Python 3.11

Reason = Literal["length", "eos_token", "stop_sequence"]


class PrefillToken(TypedDict):
    id: int
    text: str
    logprob: float | None


class Token(PrefillToken):
    special: bool


class _FinishDetails(TypedDict):
    finish_reason: Reason
    generated_tokens: int
    seed: int | None


class Details(_FinishDetails):
    """Only an entry of best_of_sequences has generated_text."""

    prefill: list[PrefillToken]
    tokens: list[Token]
    top_tokens: NotRequired[list[list[Token]]]
    best_of_sequences: NotRequired[list["Details"]]
    generated_text: NotRequired[str]


class Generated(TypedDict):
    generated_text: str
    details: NotRequired[Details]


class StreamDetails(_FinishDetails):
    input_length: int


class StreamEvent(TypedDict):
    index: int
    token: Token
    top_tokens: NotRequired[list[Token]]
    generated_text: str | None
    details: StreamDetails | None


class PlacedToken(TypedDict):
    id: int
    text: str
    start: int
    stop: int


class ChatTokens(TypedDict):
    tokenize_response: list[PlacedToken]
    templated_text: str


class ListedModel(TypedDict):
    model_id: str
    model_pipeline_tag: str
    ready: bool


class Info(TypedDict):
    model_id: str
    model_sha: str | None
    model_pipeline_tag: str
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_input_tokens: int
    max_total_tokens: int
    validation_workers: int
    max_client_batch_size: int
    router: str
    version: str
    sha: str | None
    docker_label: str | None
    models: list[ListedModel]


class TgiError(TypedDict):
    error: str
    error_type: str
    reason: NotRequired[str]
