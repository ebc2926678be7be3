"""OpenAI's request bodies, and their translation to `Request`s."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

from pydantic import AliasChoices, Field

from shardline_router.api.http.body import Format, JsonModel, List, documented
from shardline_router.api.openai.unsupported import refuse_unsupported
from shardline_router.api.translation import sampling_settings, schema_constraint
from shardline_router.core import limits, request
from shardline_router.core.errors import excerpt, invalid
from shardline_router.core.request import (
    AdapterUse,
    Chat,
    ChoiceCounts,
    Constraint,
    Image,
    InfillPrompt,
    Input,
    Request,
    ToolChoice,
)

# These fields are copied to the `Request` field of the same name.
_SAME_NAME = {
    "add_special_tokens", "min_tokens", "stop_token_ids", "ignore_eos", "skip_special_tokens",
    "temperature", "top_p", "min_p", "typical_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "freeze_scalings_after", "scalings", "priority", "seed", "top_k",
    "cache_salt", "bad_words", "allowed_token_ids",
}  # fmt: skip
_CONSTRAINTS: dict[str, request.ConstraintKind] = {
    "json": "json_schema",
    "regex": "regex",
    "choice": "choice",
    "grammar": "grammar",
}
_TOOL_CHOICES = {"auto": ToolChoice.AUTO, "none": ToolChoice.NONE, "required": ToolChoice.REQUIRED}


class Served(NamedTuple):
    """What the translation needs to know about the server."""

    model_adapters: list[AdapterUse]  # the one that `model` names, if any
    sampling_defaults: Mapping[str, float]
    max_input_tokens: int
    max_total_tokens: int
    can_infill: bool


def _also(*names: str, description: str | None = None, default: Any = None) -> Any:
    """A field that goes by several names. The others are llama.cpp's."""
    return Field(default, description=description, validation_alias=AliasChoices(*names))


class ResponseFormat(Format):
    schema_: dict[str, Any] | None = Field(None, alias="schema", description="As in llama.cpp.")

    def constraint(self, field: str) -> Constraint | None:
        if self.schema_ is None:
            return super().constraint(field)
        if self.type in ("text", "regex") or self.json_schema or self.value is not None:
            raise invalid(field, "may have a `schema` only with a JSON type, and no other schema")
        return schema_constraint(self.schema_, field)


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
    json_object: bool = False


class Body(JsonModel):
    model: str | None = documented("The model's id, or an adapter's name.")
    n: int = _also("n", "n_cmpl", description="Choices for each prompt.", default=1)
    best_of: int | None = documented("Generates this many choices, and returns the `n` likeliest.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    priority: int | None = documented("A lower number runs first. Default: 0.")
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: List[str] | None = None
    guided_grammar: str | None = None
    grammar: str | None = documented("GBNF or Lark, as in llama.cpp.")
    json_schema: dict[str, Any] | None = documented("As in llama.cpp.")
    max_tokens: int | None = _also("max_tokens", "n_predict")
    min_tokens: int | None = documented(
        "Until the reply has this many tokens, only max_tokens ends it."
    )
    stop: str | List[str] = documented("Strings that end the reply. They are not returned.", [])
    stop_token_ids: List[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    temperature: float | None = documented("0 is greedy. Default: the checkpoint's, or 1.")
    top_k: int | None = documented("0 and -1 keep all tokens.")
    top_p: float | None = documented("0 is greedy.")
    min_p: float | None = documented("Drops tokens below this fraction of the top probability.")
    typical_p: float | None = None
    repetition_penalty: float | None = _also("repetition_penalty", "repeat_penalty")
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] = documented("Maps token ids to biases from -100 to 100.", {})
    seed: int | None = documented("Choice i uses it plus i. -1 is random.", ge=-(2**63), lt=2**64)
    bad_words: List[str] | None = documented("Words that the model may not write.")
    allowed_token_ids: List[int] | None = documented("The only tokens that it may write.")
    thinking_token_budget: int | None = _also(
        "thinking_token_budget",
        "reasoning_budget_tokens",
        "thinking_budget_tokens",
        description="A chat's reasoning is closed after this many tokens. -1 is no limit.",
    )
    cache_salt: str | None = documented("Only requests with the same salt share cached prefixes.")
    truncate_prompt_tokens: int | None = documented(
        "Keeps this many of the prompt's last tokens. -1 keeps what fits."
    )
    prompt_logprobs: int | None = documented(
        "Scores the prompt, and lists this many of the likeliest tokens at each position.", ge=0
    )
    return_token_ids: bool = documented("Adds `prompt_token_ids` and `token_ids`.", False)
    return_tokens_as_token_ids: bool = documented('Logprobs name tokens as "token_id:5".', False)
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
        refuse_unsupported(parsed.model_extra or {}, parsed.repetition_penalty)
        if outputs := parsed.structured_outputs:
            refuse_unsupported(outputs.model_extra or {}, prefix="structured_outputs.")
        return parsed

    @property
    def num_top(self) -> int:
        """How many of the likeliest tokens to list beside each generated one."""
        raise NotImplementedError

    def field_names(self) -> dict[str, str]:
        """Maps `Request`'s field names to those that this caller wrote, for errors."""
        names = {"constraint": self.constraint()[0], "truncate": "truncate_prompt_tokens"}
        if (self.prompt_logprobs or 0) > self.num_top >= 0:
            names["top_logprobs"] = "prompt_logprobs"
        return names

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
        if outputs.get("json_object"):
            found.append(("structured_outputs", Constraint("json_schema", {"type": "object"})))
        if self.grammar:
            found.append(("grammar", Constraint("grammar", self.grammar)))
        if self.json_schema is not None:
            found.append(("json_schema", Constraint("json_schema", self.json_schema)))
        if len(found) > 1:
            raise invalid(found[1][0], f"is a second constraint, beside `{found[0][0]}`; give one")
        if self.structured_outputs and not found:
            raise invalid("structured_outputs", f"needs one of {', '.join(_CONSTRAINTS)}")
        return found[0] if found else ("constraint", None)

    def _requests(
        self, inputs: list[Input], served: Served, max_tokens: int | None, **settings: Any
    ) -> list[Request]:
        if self.allowed_token_ids == []:
            raise invalid("allowed_token_ids", "is empty; list some tokens, or leave it out")
        if self.prompt_logprobs is not None and self.stream:
            raise invalid("prompt_logprobs", "cannot be streamed; leave out `stream`")
        max_tokens = None if max_tokens == -1 else max_tokens
        budget = None if self.thinking_token_budget == -1 else self.thinking_token_budget
        settings |= sampling_settings(
            served.sampling_defaults, **{name: getattr(self, name) for name in _SAME_NAME}
        )
        settings["top_logprobs"] = self.num_top
        if self.prompt_logprobs is not None:
            settings["prompt_logprobs"] = True
            if self.prompt_logprobs > self.num_top >= 0:  # The engine has one count for both.
                settings["top_logprobs"] = self.prompt_logprobs
        settings |= {
            "stop": [s for s in ([self.stop] if isinstance(self.stop, str) else self.stop) if s],
            "adapters": served.model_adapters
            + [AdapterUse(u.name, u.weight, u.first_layer, u.last_layer) for u in self.adapters],
            "include_stop": self.include_stop_str_in_output,
            "max_tokens": max_tokens,
            "thinking_token_budget": budget,
            "truncate": self._truncate(served, max_tokens),
            "logit_bias": dict(map(_bias, self.logit_bias.items())),
            "constraint": self.constraint()[1],
        }
        return request.expand_choices(inputs, self.num_candidates, **settings)

    def _truncate(self, served: Served, max_tokens: int | None) -> int | None:
        if self.truncate_prompt_tokens != -1:
            return self.truncate_prompt_tokens
        context = served.max_total_tokens
        reply = max_tokens if max_tokens and 0 < max_tokens < context else 1
        return min(served.max_input_tokens, context - reply)


def _bias(entry: tuple[str, Any]) -> tuple[int, float]:
    try:
        if type(entry[1]) in (int, float):
            return int(entry[0]), float(entry[1])
    except (ValueError, OverflowError):
        pass
    raise invalid("logit_bias", f"must map token ids to numbers, but has {excerpt(entry)}")


class CompletionBody(Body):
    prompt: str | List[int] | List[str] | List[List[int]]
    max_tokens: int = _also(
        "max_tokens",
        "n_predict",
        description="May be 0 with `echo`. -1 is the rest of the context.",
        default=16,
    )
    suffix: str | None = documented("For a code model: the text that follows the infill.")
    echo: bool = False
    logprobs: int | None = documented("How many of the likeliest tokens to list.")

    @property
    def num_top(self) -> int:
        return self.logprobs or 0

    def field_names(self) -> dict[str, str]:
        names = {"token_ids": "prompt", "inputs": "prompt", "top_logprobs": "logprobs"}
        return names | super().field_names()

    def inputs(self) -> list[Any]:
        prompt = self.prompt
        return (
            [prompt]
            if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
            else prompt
        )

    def requests(self, served: Served) -> list[Request]:
        """Editors send an empty suffix to any model, so it counts only if the model can infill."""
        if self.max_tokens == 0 and not self.echo:
            raise invalid("max_tokens", "may be 0 only with `echo`")
        if (self.model_extra or {}).get("tools"):
            raise invalid("tools", "need a chat; use /v1/chat/completions")
        if self.thinking_token_budget not in (None, -1):
            raise invalid("thinking_token_budget", "needs a chat; use /v1/chat/completions")
        inputs = self.inputs()
        if self.suffix is not None and (self.suffix or served.can_infill):
            if self.echo or not all(isinstance(prompt, str) for prompt in inputs):
                raise invalid("suffix", "needs `prompt` to be text, and `echo` to be false")
            inputs = [InfillPrompt(prompt, self.suffix) for prompt in inputs]
        scores_echo = self.echo and self.logprobs is not None
        return self._requests(inputs, served, self.max_tokens, prompt_logprobs=scores_echo)


class Function(JsonModel):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = Field(
        None, validation_alias=AliasChoices("parameters", "arguments")
    )
    strict: bool = documented("Enforces the schema whenever the model calls it.", False)


class Tool(JsonModel):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(JsonModel):
    mode: Literal["auto", "required"] = "auto"
    tools: List[Tool] = Field(max_length=limits.MAX_TOOLS)


class ChosenTools(JsonModel):
    """Either the one function to call, or the tools that the model may choose from."""

    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class CalledFunction(JsonModel):
    name: str
    arguments: str | dict[str, Any] = ""


class PastCall(JsonModel):
    id: str = ""
    function: CalledFunction


class Message(JsonModel):
    role: str
    content: str | List[dict[str, Any]] = documented(
        'Text, or "text", "image_url" and "refusal" parts.', ""
    )
    refusal: str = ""
    tool_calls: List[PastCall] = Field([], max_length=limits.MAX_TOOLS)
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    def for_template(self, index: int) -> dict[str, Any]:
        content: str | list[str | Image]
        if isinstance(self.content, str):
            content = self.content
        else:
            field = f"messages.{index}.content"
            content = [_part(part, f"{field}.{at}") for at, part in enumerate(self.content)]
        if self.refusal:
            parts = [content] if isinstance(content, str) else content
            content = [*filter(None, parts), self.refusal]
        calls = [(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        reasoning = self.reasoning or self.reasoning_content
        return (self.model_extra or {}) | request.chat_message(
            self.role, content, calls, reasoning, self.tool_call_id
        )


def _part(part: dict[str, Any], field: str) -> str | Image:
    kind = part.get("type")
    if kind in ("text", "refusal") and isinstance(text := part.get(kind), str):
        return text
    if kind == "image_url":
        given = part.get(kind)  # LangChain and vLLM also take the URL by itself.
        if not isinstance(url := given.get("url") if isinstance(given, dict) else given, str):
            raise invalid(f"{field}.image_url.url", "must be a string")
        return Image(url, field)
    raise invalid(
        "messages", 'may only have content parts of the types "text", "image_url" and "refusal"'
    )


class ChatBody(Body):
    messages: List[Message] = Field(max_length=limits.MAX_MESSAGES)
    max_completion_tokens: int | None = documented("A ceiling. Default: the rest of the context.")
    logprobs: bool = False
    top_logprobs: int = 0
    tools: List[Tool] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: str | ChosenTools = documented('"auto", "none", "required", or tools.', "auto")
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = documented('For the chat template. "none" turns reasoning off.')
    separate_reasoning: bool = documented("If false, reasoning stays in `content`.", True)
    include_reasoning: bool = documented("If false, the reply leaves its reasoning out.", True)
    chat_template_kwargs: dict[str, Any] = documented("More variables for the template.", {})
    documents: List[dict[str, Any]] | None = documented("For a template that does retrieval.")
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @property
    def num_top(self) -> int:
        return self.top_logprobs

    def field_names(self) -> dict[str, str]:
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        return {"max_tokens": limit} | super().field_names()

    def tool_rules(self) -> tuple[ToolChoice | str, list[str] | None]:
        """Returns `Chat`'s `tool_choice` and `allowed_tools`."""
        choice = self.tool_choice
        if isinstance(choice, str):  # TGI also takes a tool's bare name.
            return _TOOL_CHOICES.get(choice, choice), None
        if choice.type == "function" and choice.function:
            return choice.function.name, None
        if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
            return _TOOL_CHOICES[allowed.mode], [tool.function.name for tool in allowed.tools]
        raise invalid(f"tool_choice.{choice.type}", "is missing; add it")

    def chat(self) -> Chat:
        effort, (tool_choice, allowed_tools) = self.reasoning_effort, self.tool_rules()
        variables = {"reasoning_effort": effort, "documents": self.documents}
        functions = (tool.function for tool in self.tools)
        return Chat(
            [message.for_template(index) for index, message in enumerate(self.messages)],
            self.add_generation_prompt,
            self.continue_final_message,
            {name: value for name, value in variables.items() if value} | self.chat_template_kwargs,
            [request.Tool(f.name, f.description, f.parameters, f.strict) for f in functions],
            tool_choice,
            self.parallel_tool_calls,
            self.separate_reasoning or not self.include_reasoning,
            allowed_tools,
            thinking=effort != "none" if effort else None,
        )

    def requests(self, served: Served) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs `logprobs` to be true")
        if (self.model_extra or {}).get("echo"):
            raise invalid("echo", "is not supported in a chat; use `prompt_logprobs`")
        newer = self.max_completion_tokens
        max_tokens = self.max_tokens if newer is None else newer
        if max_tokens is not None and max_tokens < 1 and max_tokens != -1:
            raise invalid("max_tokens", "must be at least 1, or -1 for the rest of the context")
        # Agents ask for the same large number whatever the model, so it is only a ceiling.
        ceiling = max_tokens and min(max_tokens, limits.MAX_COUNT)
        return self._requests([self.chat()], served, ceiling, min_tokens_to_clamp=1)
