"""The body of a Responses call, and its translation to a `Request`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import Field, field_validator
from pydantic_core import from_json, to_json

from shardline_router.api.http.body import JsonModel, List, documented
from shardline_router.api.responses import items, store
from shardline_router.api.responses.tools import (
    ResponsesTool,
    ResponsesToolChoice,
    Toolset,
    offered,
)
from shardline_router.api.translation import sampling_settings, schema_constraint
from shardline_router.core.errors import invalid
from shardline_router.core.limits import MAX_MESSAGES, MAX_TOOLS
from shardline_router.core.request import AdapterUse, Chat, Constraint, Request

MAX_ITEMS = 4 * MAX_MESSAGES  # One reply is several items.
# These fields are copied to the `Request` field of the same name.
_SAME_NAME = {
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "seed", "priority", "cache_salt", "ignore_eos", "top_logprobs",
}  # fmt: skip
# Unknown fields are ignored, but ignoring these would silently change what was asked for.
_UNSUPPORTED = {
    "background": "stream the response instead",
    "conversation": "use `previous_response_id`, or send the history as `input`",
    "prompt": "send the prompt's text as `instructions` and `input`",
    "context_management": "shorten the history in the client",
    "moderation": "leave it out",
    "image": "only text is generated",
    "messages": "use `input`, or /v1/chat/completions",
    "response_format": "use `text.format`",
    "structured_outputs": "use `text.format`, or /v1/chat/completions",
    "max_tokens": "use `max_output_tokens`",
}


class TextFormat(JsonModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "response"
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")

    def constraint(self) -> Constraint | None:
        if self.type == "text":
            return None
        schema = self.schema_ if self.type == "json_schema" else {"type": "object"}
        return schema_constraint(schema, "text.format")

    def echo(self) -> dict[str, Any]:
        schema = {"name": self.name, "schema": self.schema_, "strict": True}
        return {"type": self.type} | (schema if self.type == "json_schema" else {})


class TextOptions(JsonModel):
    format: TextFormat = TextFormat()


class ReasoningOptions(JsonModel):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = documented(
        '"none" turns reasoning off. The others turn it on, and are passed to the chat template.'
    )


class ResponsesBody(JsonModel):
    model: str | None = documented("The model's id, or an adapter's name.")
    input: List[items.InputItem] = documented("Items, or a user's text.", [], max_length=MAX_ITEMS)
    instructions: str | None = documented("A system message, for this response only.")
    previous_response_id: str | None = documented("A stored response, whose history comes first.")
    store: bool = documented("Whether to keep the response in memory.", True)
    stream: bool = False
    tools: List[ResponsesTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    max_output_tokens: int | None = documented("It is lowered to fit the context.", ge=1, lt=2**31)
    include: List[str] = documented('Only "message.output_text.logprobs" has an effect.', [])
    top_logprobs: int = 0
    metadata: dict[str, str] = documented("Returned as it is.", {}, max_length=16)
    temperature: float | None = documented("0 is greedy. Default: the checkpoint's, or 1.")
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: str | List[str] = documented("Strings that end the reply. They are not returned.", [])
    ignore_eos: bool | None = None
    priority: int | None = documented("A lower number runs first. Default: 0.")
    cache_salt: str | None = documented("Only requests with the same salt share cached prefixes.")
    thinking_token_budget: int | None = documented("Ends the reasoning after this many tokens.")
    chat_template_kwargs: dict[str, Any] = documented("More variables for the template.", {})

    @field_validator("input", mode="before", json_schema_input_type=str | list[items.InputItem])
    @classmethod
    def _text_as_item(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @classmethod
    def parse(cls, body: bytes) -> Self:
        parsed = super().parse(body)
        for name, instead in _UNSUPPORTED.items():
            if (parsed.model_extra or {}).get(name):
                raise invalid(name, f"is not supported here; {instead}")
        return parsed

    @property
    def logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def references(self) -> list[str]:
        return [item.id or "" for item in self.input if item.kind == "item_reference"]


class Turn:
    """A call's body, joined with the stored items that it continues or refers to.

    The work of its constructor and its methods grows with their size.
    """

    def __init__(
        self, body: ResponsesBody, history: Sequence[bytes], referenced: Mapping[str, bytes]
    ) -> None:
        self.body, self.id = body, store.new_response_id()
        self.inputs = [
            from_json(referenced[item.id or ""])
            if item.kind == "item_reference"
            else items.normalized(item, f"input.{index}")
            for index, item in enumerate(body.input)
        ]
        self._items = [*map(from_json, history), *self.inputs]
        added = (tool for item in self._items for tool in item.get("tools", ()))
        # A tool that an item adds again replaces its earlier definition.
        latest = {tool["name"]: tool for tool in added}
        self.toolset = Toolset([*body.tools, *map(ResponsesTool.model_validate, latest.values())])

    def chat(self) -> Chat:
        body, effort = self.body, self.body.reasoning.effort
        messages = items.to_messages(self._items, len(self._items) - len(self.inputs))
        if body.instructions:
            messages.insert(0, {"role": "system", "content": body.instructions})
        if not messages:
            raise invalid("input", "is required; give a text or at least one message")
        tool_choice, allowed_tools = self.toolset.choose(body.tool_choice)
        variables = {"reasoning_effort": effort} if effort else {}
        return Chat(
            messages,
            variables=variables | body.chat_template_kwargs,
            tools=self.toolset.functions,
            tool_choice=tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            allowed_tools=allowed_tools,
            thinking=None if effort is None else effort != "none",
        )

    def request(self, adapters: Sequence[AdapterUse], defaults: Mapping[str, float]) -> Request:
        body, budget = self.body, self.body.thinking_token_budget
        return Request(
            self.chat(),
            thinking_token_budget=None if budget == -1 else budget,
            constraint=body.text.format.constraint(),
            max_tokens=body.max_output_tokens,
            min_tokens_to_clamp=1,
            stop=[s for s in ([body.stop] if isinstance(body.stop, str) else body.stop) if s],
            adapters=adapters,
            **sampling_settings(defaults, **body.model_dump(include=_SAME_NAME)),
        )

    def settings(self, request: Request) -> dict[str, Any]:
        """The fields of a response that repeat what was asked for."""
        body, choice = self.body, self.body.tool_choice
        repeated = (
            "instructions", "previous_response_id", "parallel_tool_calls", "max_output_tokens",
            "top_logprobs", "metadata",
        )  # fmt: skip
        return {name: getattr(body, name) for name in repeated} | {
            "tools": [tool.echo() for tool in offered(body.tools)],
            "tool_choice": choice if isinstance(choice, str) else choice.echo(),
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "text": {"format": body.text.format.echo()},
            "temperature": request.temperature,
            "top_p": request.top_p,
            "truncation": "disabled",
            "background": False,
        }

    def stored(self, response: bytes, outputs: Sequence[dict[str, Any]]) -> store.StoredResponse:
        encoded = [
            to_json(item | {"id": store.item_id(item["type"], self.id, index)})
            for index, item in enumerate([*self.inputs, *outputs])
        ]
        previous_id = self.body.previous_response_id or None
        return store.StoredResponse(self.id, previous_id, response, encoded, len(self.inputs))
