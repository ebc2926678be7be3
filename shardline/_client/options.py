"""The types of the clients' arguments."""

from collections.abc import Mapping, Sequence
from typing import Any, Required, TypeAlias, TypedDict

from shardline_proto import generation_pb2 as pb

# These may also be pydantic's models and objects, whose types cannot be imported here.
_Message: TypeAlias = Any
_Tool: TypeAlias = Any
_Schema: TypeAlias = Any

Input: TypeAlias = str | Sequence[int] | Sequence[_Message] | pb.Chat
Inputs: TypeAlias = Sequence[Input] | pb.Inputs


class Message(TypedDict):
    """The simplest kind of chat message. A dict may also have OpenAI's other keys."""

    role: str
    content: str


class Adapter(TypedDict, total=False):
    """One adapter of a request. AdapterUse in generation.proto explains the fields."""

    name: Required[str]
    weight: float
    first_layer: int
    last_layer: int


class ChatOptions(TypedDict, total=False):
    """The fields of Chat; generation.proto explains each."""

    tools: Sequence[_Tool]
    tool_choice: str | Mapping[str, Any]  # "auto", "none", "required" or one tool
    allowed_tools: Sequence[str]
    parallel_tool_calls: bool
    thinking: bool
    separate_reasoning: bool
    template_variables: Mapping[str, Any]
    add_generation_prompt: bool
    continue_final_message: bool


class TokenizeOptions(ChatOptions, total=False):
    model: str
    add_special_tokens: bool | None
    suffix: str


class Options(TokenizeOptions, total=False):
    """The fields of GenerateRequest and of Chat; generation.proto explains each."""

    max_tokens: int
    min_tokens: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    include_stop: bool
    skip_special_tokens: bool
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    seed: int
    top_logprobs: int
    prompt_logprobs: bool
    adapters: Sequence[Adapter]
    freeze_scalings_after: int
    scalings: bool
    constraint: pb.Constraint | Mapping[str, Any]
    json_schema: _Schema  # short for constraint={"json_schema": ...}
    n: int
    best_of: int
    priority: int
    truncate: int
    relative_frequency: bool
    processed_logprobs: bool
    coalesce: bool
    cache_salt: str
    bad_words: Sequence[str]
    allowed_token_ids: Sequence[int]
    thinking_token_budget: int


class PoolingOptions(TypedDict, total=False):
    model: str
    truncate: bool
    prompt_name: str
    priority: int


class EmbedOptions(PoolingOptions, total=False):
    """The fields of EmbedRequest; generation.proto explains each."""

    dimensions: int
    normalize: bool


class RerankOptions(PoolingOptions, total=False):
    """The fields of RerankRequest; generation.proto explains each."""

    top_n: int
    raw_scores: bool
