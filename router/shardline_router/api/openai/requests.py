"""OpenAI's request bodies, and their translation to `Request`s."""

from typing import Any, Literal, Self

from pydantic import AliasChoices, Field

from shardline_router.api.http.body import Format, JsonModel, List, documented
from shardline_router.api.translation import schema_constraint
from shardline_router.core import limits, request
from shardline_router.core.errors import excerpt, invalid
from shardline_router.core.request import (
    AdapterUse,
    Chat,
    ChoiceCounts,
    Constraint,
    InfillPrompt,
    Input,
    Request,
    ToolChoice,
)

# These fields are copied to the `Request` field of the same name.
_SAME_NAME = {
    "add_special_tokens", "min_tokens", "stop_token_ids", "ignore_eos", "skip_special_tokens",
    "temperature", "top_p", "min_p", "typical_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "freeze_scalings_after", "scalings", "priority", "seed",
}  # fmt: skip
# Unknown fields are ignored, but ignoring these would silently change what was asked for.
_UNSUPPORTED = {"functions": "use `tools`", "use_beam_search": "use `best_of`"}
_CONSTRAINTS: dict[str, request.ConstraintKind] = {
    "json": "json_schema",
    "regex": "regex",
    "choice": "choice",
    "grammar": "grammar",
}
_TOOL_CHOICES = {"auto": ToolChoice.AUTO, "none": ToolChoice.NONE, "required": ToolChoice.REQUIRED}


class Use(JsonModel):
    name: str
    weight: float = 1.0
    first_layer: int = 0
    last_layer: int | None = None


class StreamOptions(JsonModel):
    include_usage: bool = False


class StructuredOutputs(JsonModel):
    """Exactly one of these."""

    json_: dict[str, Any] | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: List[str] | None = None
    grammar: str | None = documented("Lark or GBNF.")


class Body(JsonModel):
    model: str | None = documented("The model's id, or an adapter's name.")
    n: int = documented("Choices for each prompt.", 1)
    best_of: int | None = documented("Generates this many choices, and returns the `n` likeliest.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    priority: int | None = documented("A lower number runs first. Default: 0.")
    response_format: Format | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: List[str] | None = None
    guided_grammar: str | None = None
    max_tokens: int | None = None
    min_tokens: int | None = documented(
        "Until the reply has this many tokens, only max_tokens ends it."
    )
    stop: str | List[str] = documented("Strings that end the reply. They are not returned.", [])
    stop_token_ids: List[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    temperature: float | None = documented("0 is greedy. Default: 1.")
    top_k: int = documented("0 and -1 keep all tokens.", 0)
    top_p: float | None = None
    min_p: float | None = documented("Drops tokens below this fraction of the top probability.")
    typical_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] = documented("Maps token ids to biases from -100 to 100.", {})
    seed: int | None = documented("Choice i uses this seed plus i.", ge=-(2**63), lt=2**64)
    adapters: List[Use] = documented(
        "Adapters to apply, besides any that `model` names.",
        [],
        max_length=limits.MAX_REQUEST_ADAPTERS,
    )
    freeze_scalings_after: int | None = documented(
        "X-LoRA: keeps the scalings fixed after this many tokens."
    )
    scalings: bool = documented("X-LoRA: returns each token's scalings.", False)

    @classmethod
    def parse(cls, body: bytes) -> Self:
        parsed = super().parse(body)
        for name, instead in _UNSUPPORTED.items():
            if (parsed.model_extra or {}).get(name):
                raise invalid(name, f"is not supported; {instead}")
        return parsed

    @property
    def num_candidates(self) -> int:
        """The number of choices to generate for each prompt, of which `n` are returned."""
        return self.n if self.best_of is None else self.best_of

    def counts(self, num_inputs: int) -> ChoiceCounts:
        return ChoiceCounts(num_inputs, self.n, self.num_candidates)

    def constraint(self) -> tuple[str, Constraint | None]:
        """Returns the name of the field that has the constraint, and the constraint."""
        found = []
        if self.response_format and (parsed := self.response_format.constraint("response_format")):
            found.append(("response_format", parsed))
        outputs = (
            self.structured_outputs.model_dump(by_alias=True) if self.structured_outputs else {}
        )
        for name, kind in _CONSTRAINTS.items():
            older = f"guided_{name}"
            given = {"structured_outputs": outputs.get(name), older: getattr(self, older)}
            found += [
                (
                    field,
                    schema_constraint(value, field) if name == "json" else Constraint(kind, value),
                )
                for field, value in given.items()
                if value is not None
            ]
        if len(found) > 1:
            raise invalid(found[1][0], f"is a second constraint, beside `{found[0][0]}`; give one")
        if self.structured_outputs and not found:
            raise invalid("structured_outputs", f"needs one of {', '.join(_CONSTRAINTS)}")
        return found[0] if found else ("constraint", None)

    def _requests(
        self, inputs: list[Input], model_adapters: list[AdapterUse], **settings: Any
    ) -> list[Request]:
        settings |= self.model_dump(include=_SAME_NAME, exclude_none=True)
        settings |= {
            "stop": [s for s in ([self.stop] if isinstance(self.stop, str) else self.stop) if s],
            "adapters": model_adapters
            + [AdapterUse(u.name, u.weight, u.first_layer, u.last_layer) for u in self.adapters],
            "include_stop": self.include_stop_str_in_output,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "logit_bias": dict(map(_bias, self.logit_bias.items())),
            "constraint": self.constraint()[1],
        }
        return request.expand_choices(inputs, self.num_candidates, **settings)


def _bias(entry: tuple[str, Any]) -> tuple[int, float]:
    try:
        if type(entry[1]) in (int, float):
            return int(entry[0]), float(entry[1])
    except (ValueError, OverflowError):
        pass
    raise invalid("logit_bias", f"must map token ids to numbers, but has {excerpt(entry)}")


class CompletionBody(Body):
    prompt: str | List[int] | List[str] | List[List[int]]
    max_tokens: int = documented("May be 0 with `echo`.", 16)
    suffix: str | None = documented("For a code model: the text that follows the infill.")
    echo: bool = False
    logprobs: int | None = documented("How many of the likeliest tokens to list.")

    def inputs(self) -> list[Any]:
        prompt = self.prompt
        return (
            [prompt]
            if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
            else prompt
        )

    def requests(self, model_adapters: list[AdapterUse], can_infill: bool) -> list[Request]:
        """Editors send an empty suffix to any model, so it counts only if the model can infill."""
        if self.max_tokens == 0 and not self.echo:
            raise invalid("max_tokens", "may be 0 only with `echo`")
        if (self.model_extra or {}).get("tools"):
            raise invalid("tools", "need a chat; use /v1/chat/completions")
        inputs = self.inputs()
        if self.suffix is not None and (self.suffix or can_infill):
            if self.echo or not all(isinstance(prompt, str) for prompt in inputs):
                raise invalid("suffix", "needs `prompt` to be text, and `echo` to be false")
            inputs = [InfillPrompt(prompt, self.suffix) for prompt in inputs]
        return self._requests(
            inputs,
            model_adapters,
            max_tokens=self.max_tokens,
            top_logprobs=self.logprobs or 0,
            prompt_logprobs=self.echo and self.logprobs is not None,
        )


class Function(JsonModel):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = Field(
        None, validation_alias=AliasChoices("parameters", "arguments")
    )


class Tool(JsonModel):
    type: Literal["function"] = "function"
    function: Function


class CalledFunction(JsonModel):
    name: str
    arguments: str | dict[str, Any] = ""


class PastCall(JsonModel):
    id: str = ""
    function: CalledFunction


class Message(JsonModel):
    role: str
    content: str | List[dict[str, Any]] = documented('Text, or parts of the type "text".', "")
    tool_calls: List[PastCall] = Field([], max_length=limits.MAX_TOOLS)
    tool_call_id: str | None = None
    reasoning: str | None = None

    def for_template(self) -> dict[str, Any]:
        content = self.content
        if not isinstance(content, str):
            if not all(p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
                raise invalid("messages", 'may only have content parts of the type "text"')
            content = "\n".join(part["text"] for part in content)
        calls = [(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        return (self.model_extra or {}) | request.chat_message(
            self.role, content, calls, self.reasoning, self.tool_call_id
        )


class ChatBody(Body):
    messages: List[Message] = Field(max_length=limits.MAX_MESSAGES)
    max_completion_tokens: int | None = documented("Default: the rest of the context.")
    logprobs: bool = False
    top_logprobs: int = 0
    tools: List[Tool] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: str | Tool = documented('"auto", "none", "required", or one tool.', "auto")
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = documented("Passed to the chat template.")
    separate_reasoning: bool = documented("If false, reasoning stays in `content`.", True)
    chat_template_kwargs: dict[str, Any] = documented("More variables for the template.", {})
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @property
    def resolved_tool_choice(self) -> ToolChoice | str:
        """TGI also takes a tool's bare name."""
        choice = self.tool_choice
        return (
            _TOOL_CHOICES.get(choice, choice) if isinstance(choice, str) else choice.function.name
        )

    def chat(self) -> Chat:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        functions = (tool.function for tool in self.tools)
        return Chat(
            [message.for_template() for message in self.messages],
            self.add_generation_prompt,
            self.continue_final_message,
            effort | self.chat_template_kwargs,
            [request.Tool(f.name, f.description, f.parameters) for f in functions],
            self.resolved_tool_choice,
            self.parallel_tool_calls,
            self.separate_reasoning,
        )

    def requests(self, model_adapters: list[AdapterUse]) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs `logprobs` to be true")
        newer = self.max_completion_tokens
        if (max_tokens := self.max_tokens if newer is None else newer) == 0:
            raise invalid("max_tokens", "must be at least 1")
        return self._requests(
            [self.chat()], model_adapters, max_tokens=max_tokens, top_logprobs=self.top_logprobs
        )
