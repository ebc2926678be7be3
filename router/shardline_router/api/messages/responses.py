"""Anthropic's response types, for the renderers and the OpenAPI document."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # the one that pydantic reads on Python 3.11

StopReason = Literal[
    "end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"
]


class MessagesUsage(TypedDict):
    """The prompt's length is the sum of `input_tokens` and `cache_read_input_tokens`."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: dict[str, int]


class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock


class MessagesStop(TypedDict):
    stop_reason: StopReason | None
    stop_sequence: str | None


class MessagesReply(MessagesStop):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    usage: MessagesUsage


class MessagesEvent(TypedDict):
    """Its `event:` line repeats its type."""

    type: Literal[
        "message_start",
        "content_block_start",
        "content_block_delta",
        "content_block_stop",
        "message_delta",
        "message_stop",
    ]
    message: NotRequired[MessagesReply]
    index: NotRequired[int]
    content_block: NotRequired[ContentBlock]
    delta: NotRequired[dict[str, str | None]]
    usage: NotRequired[MessagesUsage]


class MessagesTokenCount(TypedDict):
    input_tokens: int


class MessagesProblem(TypedDict):
    type: str
    message: str
    details: NotRequired[dict[str, str]]


class MessagesError(TypedDict):
    type: Literal["error"]
    error: MessagesProblem
