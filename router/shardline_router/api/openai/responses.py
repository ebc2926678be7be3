"""OpenAI's response types, for the OpenAPI document. A test checks real responses against them."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # the one that pydantic reads on Python 3.11

Reason = Literal["stop", "length", "tool_calls"] | None


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int]


class PromptLogprob(TypedDict):
    logprob: float
    rank: int | None
    decoded_token: str


class _PromptFields(TypedDict, total=False):
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[str, PromptLogprob] | None]


class _Head(TypedDict):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    usage: NotRequired[Usage]


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    text_offset: list[int]
    top_logprobs: list[dict[str, float] | None]


class TextChoice(_PromptFields):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Reason
    token_ids: NotRequired[list[int]]
    scalings: NotRequired[dict[str, Any]]


class Completion(_Head):
    choices: list[TextChoice]


class TokenLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: NotRequired[list["TokenLogprob"]]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]
    refusal: None


class FunctionCall(TypedDict):
    name: NotRequired[str]
    arguments: str


class ToolCall(TypedDict, total=False):
    """In a stream, only a call's first delta has `id`, `type` and a name."""

    index: int
    id: str
    type: Literal["function"]
    function: FunctionCall


class AssistantMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning: str
    reasoning_content: str
    tool_calls: list[ToolCall]


class ChatChoice(TypedDict):
    """A whole response has `message`, and a stream's chunk has `delta`."""

    index: int
    message: NotRequired[AssistantMessage]
    delta: NotRequired[AssistantMessage]
    logprobs: ChatLogprobs | None
    finish_reason: Reason
    token_ids: NotRequired[list[int]]
    scalings: NotRequired[dict[str, Any]]


class ChatCompletion(_Head, _PromptFields):
    choices: list[ChatChoice]


class ImageLimits(TypedDict):
    max_images: int
    max_image_pixels: int


class Model(TypedDict):
    id: str
    object: str
    created: int
    owned_by: str
    max_model_len: int | None
    task: str
    ready: bool
    max_request_bytes: int
    images: ImageLimits | None
    parent: NotRequired[str]
    kind: NotRequired[str]


class Models(TypedDict):
    object: str
    data: list[Model]


class Tokenized(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(TypedDict):
    prompt: str


class TokenizerInfo(TypedDict):
    eos_token: str | None
    bos_token: str | None
    chat_template: str | None
    vocab_size: int


class Problem(TypedDict):
    message: str
    type: str
    param: str | None
    code: int


class OpenAiError(TypedDict):
    error: Problem
