"""Anthropic's request bodies, and their translation to a `Request`."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

from pydantic import Field
from pydantic_core import to_json

from shardline_router.api.http.body import JsonModel, List, documented
from shardline_router.api.messages.history import Turn, blocks, template_messages
from shardline_router.api.translation import sampling_settings
from shardline_router.core import limits
from shardline_router.core.errors import excerpt, invalid
from shardline_router.core.request import AdapterUse, Chat, Constraint, Request, Tool, ToolChoice

# Unknown fields are ignored, but ignoring these would silently change what was asked for.
_UNSUPPORTED = {
    "mcp_servers": "connect to them from the client, and send their tools in `tools`",
    "container": "this server runs no code",
    "thread": "send the whole conversation in `messages`",
    "compaction": "ask for a summary in a message",
}
# The caller runs these tools and counts on them, but only Anthropic's models know their schemas.
_SCHEMALESS_TOOLS = ("bash_", "text_editor_", "computer_", "browser_", "memory_")
_TOOL_CHOICES = {"auto": ToolChoice.AUTO, "any": ToolChoice.REQUIRED, "none": ToolChoice.NONE}
_TEMPLATE_EFFORTS = {"xhigh": "high", "max": "high"}  # Most templates know only three levels.


class MessagesTool(JsonModel):
    type: str = documented("A server tool's type leaves the tool out of the prompt.", "custom")
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    input_examples: List[dict[str, Any]] = documented("Added to the description.", [])
    strict: bool = documented("Whether the schema is enforced on every call.", False)
    eager_input_streaming: bool = documented("Streams the input before it is checked.", False)

    def for_template(self) -> Tool:
        examples = [f"Example input: {to_json(input).decode()}" for input in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples]))
        return Tool(self.name, description, self.input_schema, self.strict)


class MessagesToolChoice(JsonModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = documented('For the type "tool".')
    disable_parallel_tool_use: bool = False


class MessagesThinking(JsonModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = documented("The most tokens to think for.", ge=0, lt=2**31)
    display: str | None = documented('With "omitted", thinking blocks have only a signature.')


class MessagesFormat(JsonModel):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class MessagesOutputConfig(JsonModel):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = documented(
        "Passed to the chat template as `reasoning_effort`."
    )
    format: MessagesFormat | None = None


class MessagesTurn(JsonModel):
    role: Literal["user", "assistant", "system"]
    content: str | List[dict[str, Any]] = documented("Text, or content blocks.", "")
    clear_at: Literal["never", "next_user_message"] = documented("For a system turn.", "never")
    output_config: MessagesOutputConfig | None = documented("A system turn may change the effort.")


class CountTokensBody(JsonModel):
    model: str | None = documented("The model's id, or an adapter's name.")
    messages: List[MessagesTurn] = Field(min_length=1, max_length=limits.MAX_MESSAGES)
    system: str | List[dict[str, Any]] = documented("Text, or text blocks.", "")
    tools: List[MessagesTool] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: MessagesToolChoice = MessagesToolChoice(type="auto")
    thinking: MessagesThinking | None = documented("Default: as the chat template has it.")
    output_config: MessagesOutputConfig = MessagesOutputConfig()
    chat_template_kwargs: dict[str, Any] = documented("More variables for the template.", {})

    @classmethod
    def parse(cls, body: bytes) -> Self:
        parsed = super().parse(body)
        for name, instead in _UNSUPPORTED.items():
            if (parsed.model_extra or {}).get(name):
                raise invalid(name, f"is not supported; {instead}")
        return parsed

    def chat(self) -> Chat:
        """A final assistant message is a prefill, which the model continues."""
        messages = template_messages(self._turns())
        if messages[-1:] == [{"role": "assistant", "content": ""}]:
            messages.pop()
        prefill = bool(messages) and messages[-1]["role"] == "assistant"
        if prefill and "tool_calls" in messages[-1]:
            raise invalid("messages", "end with a tool_use; add a user turn with its tool_result")
        return Chat(
            messages,
            continue_final_message=prefill,
            variables=self._effort() | self.chat_template_kwargs,
            tools=list(self._tools()),
            tool_choice=self._tool_choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            thinking=self.thinking.type != "disabled" if self.thinking else None,
        )

    def _turns(self) -> Iterator[Turn]:
        yield Turn("system", blocks(self.system, "system"))
        users = (index for index, turn in enumerate(self.messages) if turn.role == "user")
        last_user = max(users, default=0)
        for index, turn in enumerate(self.messages):
            expires = turn.role == "system" and turn.clear_at == "next_user_message"
            if not (expires and index < last_user):
                yield Turn(turn.role, blocks(turn.content, f"messages.{index}.content"))

    def _effort(self) -> dict[str, str]:
        """The latest effort that was asked for, as a variable for the template."""
        for config in [*(turn.output_config for turn in self.messages[::-1]), self.output_config]:
            if config and config.effort:
                return {"reasoning_effort": _TEMPLATE_EFFORTS.get(config.effort, config.effort)}
        return {}

    def _tools(self) -> Iterator[Tool]:
        """Leaves out server tools. Agents offer them to any model, and nothing here runs them."""
        for index, tool in enumerate(self.tools):
            if tool.type == "custom" or tool.input_schema is not None:
                yield tool.for_template()
            elif tool.type.startswith(_SCHEMALESS_TOOLS):
                raise invalid(
                    f"tools.{index}",
                    f"has the type {excerpt(tool.type)}, whose schema this model does not know; "
                    "give it a `description` and an `input_schema`",
                )
            elif self.tool_choice.type == "tool" and self.tool_choice.name == tool.name:
                raise invalid(
                    "tool_choice",
                    f"names the server tool {excerpt(tool.name)}, but this server runs no tools",
                )

    def _tool_choice(self) -> ToolChoice | str:
        choice = self.tool_choice
        if choice.type != "tool":
            return _TOOL_CHOICES[choice.type]
        if choice.name is None:
            raise invalid("tool_choice.name", 'is required for the type "tool"')
        return choice.name


class MessagesBody(CountTokensBody):
    max_tokens: int | None = documented("A ceiling, which may pass the context.", ge=0, lt=2**31)
    stream: bool = False
    stop_sequences: List[str] = documented("Strings that end the reply.", [])
    temperature: float | None = documented("0 is greedy. Default: the checkpoint's, or else 1.")
    top_k: int | None = None
    top_p: float | None = None
    output_format: MessagesFormat | None = documented("The older place of `output_config.format`.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    priority: int = documented("A lower number runs first.", 0)
    cache_salt: str = documented("Only requests with the same salt share cached prefixes.", "")

    @property
    def omits_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.display == "omitted"

    @property
    def field_names(self) -> dict[str, str]:
        """This body's names for the fields of `Request` and `Chat`, where they differ."""
        return {
            "stop": "stop_sequences",
            "constraint": "output_format" if self.output_format else "output_config.format",
            "thinking_token_budget": "thinking.budget_tokens",
            "continue_final_message": "messages",
        }

    def request(self, adapters: list[AdapterUse], defaults: Mapping[str, float]) -> Request:
        if self.output_format and self.output_config.format:
            raise invalid("output_format", "is a second format, beside `output_config`; give one")
        format, thinking = self.output_format or self.output_config.format, self.thinking
        budget = thinking.budget_tokens if thinking and thinking.type != "disabled" else None
        sampling = self.model_dump(include={"temperature", "top_k", "top_p", "seed"})
        return Request(
            self.chat(),
            priority=self.priority,
            constraint=Constraint("json_schema", format.schema_) if format else None,
            cache_salt=self.cache_salt,
            thinking_token_budget=budget,
            max_tokens=self.max_tokens,
            min_tokens_to_clamp=1,  # Agents ask for 32,000 tokens, whatever the context.
            stop=self.stop_sequences,
            adapters=adapters,
            **sampling_settings(defaults, **sampling),
        )
