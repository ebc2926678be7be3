"""Request bodies, and the requests that they stand for."""

from typing import Any, Literal, Self

from pydantic import AliasChoices, Field

from shardline_router.api.http.body import Document, Format, List, about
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

_SAME_NAME = {
    "add_special_tokens", "min_tokens", "stop_token_ids", "ignore_eos", "skip_special_tokens",
    "temperature", "top_p", "min_p", "typical_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "freeze_scalings_after", "scalings", "priority", "seed",
}  # fmt: skip
# Ignoring one of these would give an answer to another question.
_UNSUPPORTED = {"functions": "use `tools`", "use_beam_search": "use `best_of`"}
_CONSTRAINTS: dict[str, request.ConstraintKind] = {
    "json": "json_schema",
    "regex": "regex",
    "choice": "choice",
    "grammar": "grammar",
}
_TOOL_CHOICES = {"auto": ToolChoice.AUTO, "none": ToolChoice.NONE, "required": ToolChoice.REQUIRED}


class Use(Document):
    name: str
    weight: float = 1.0
    first_layer: int = 0
    last_layer: int | None = None


class StreamOptions(Document):
    include_usage: bool = False


class StructuredOutputs(Document):
    """Exactly one of these."""

    json_: dict[str, Any] | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: List[str] | None = None
    grammar: str | None = about("Lark or GBNF.")


class Body(Document):
    model: str | None = about("The model's id, or an adapter's name.")
    n: int = about("Choices for each prompt.", 1)
    best_of: int | None = about("Generates this many, and gives the `n` likeliest.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    priority: int | None = about("A lower number runs first. Default: 0.")
    response_format: Format | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: List[str] | None = None
    guided_grammar: str | None = None
    max_tokens: int | None = None
    min_tokens: int | None = about("Only max_tokens ends a reply that is shorter.")
    stop: str | List[str] = about("Cut from the text.", [])
    stop_token_ids: List[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    temperature: float | None = about("0 is greedy. Default: 1.")
    top_k: int = about("0 and -1 keep all tokens.", 0)
    top_p: float | None = None
    min_p: float | None = about("A fraction of the likeliest token's probability.")
    typical_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] = about("Token ids, to numbers from -100 to 100.", {})
    seed: int | None = about("Choice i has this plus i.", ge=-(2**63), lt=2**64)
    adapters: List[Use] = about(
        "A blend, besides any that `model` names.", [], max_length=limits.MAX_BLEND
    )
    freeze_scalings_after: int | None = about("X-LoRA: its scalings stay after this many tokens.")
    scalings: bool = about("X-LoRA: lists its scalings.", False)

    @classmethod
    def parse(cls, body: bytes) -> Self:
        parsed = super().parse(body)
        for name, instead in _UNSUPPORTED.items():
            if (parsed.model_extra or {}).get(name):
                raise invalid(name, f"is not supported; {instead}")
        return parsed

    @property
    def candidates(self) -> int:
        """Generated for each prompt."""
        return self.n if self.best_of is None else self.best_of

    def counts(self, num_inputs: int) -> ChoiceCounts:
        return ChoiceCounts(num_inputs, self.n, self.candidates)

    def constraint(self) -> tuple[str, Constraint | None]:
        """After the field that it came from."""
        found = []
        if self.response_format and (own := self.response_format.constraint("response_format")):
            found.append(("response_format", own))
        outputs = (
            self.structured_outputs.model_dump(by_alias=True) if self.structured_outputs else {}
        )
        for name, kind in _CONSTRAINTS.items():
            older = f"guided_{name}"
            given = {"structured_outputs": outputs.get(name), older: getattr(self, older)}
            found += [
                (field, schema_constraint(own, field) if name == "json" else Constraint(kind, own))
                for field, own in given.items()
                if own is not None
            ]
        if len(found) > 1:
            raise invalid(found[1][0], f"is a second constraint, beside `{found[0][0]}`; give one")
        if self.structured_outputs and not found:
            raise invalid("structured_outputs", f"needs one of {', '.join(_CONSTRAINTS)}")
        return found[0] if found else ("constraint", None)

    def _requests(
        self, inputs: list[Input], named: list[AdapterUse], **settings: Any
    ) -> list[Request]:
        settings |= self.model_dump(include=_SAME_NAME, exclude_none=True)
        settings |= {
            "stop": [s for s in ([self.stop] if isinstance(self.stop, str) else self.stop) if s],
            "adapters": named
            + [AdapterUse(u.name, u.weight, u.first_layer, u.last_layer) for u in self.adapters],
            "include_stop": self.include_stop_str_in_output,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "logit_bias": dict(map(_bias, self.logit_bias.items())),
            "constraint": self.constraint()[1],
        }
        return request.choices(inputs, self.candidates, **settings)


def _bias(entry: tuple[str, Any]) -> tuple[int, float]:
    try:
        if type(entry[1]) in (int, float):
            return int(entry[0]), float(entry[1])
    except (ValueError, OverflowError):
        pass
    raise invalid("logit_bias", f"must map token ids to numbers, but has {excerpt(entry)}")


class CompletionBody(Body):
    prompt: str | List[int] | List[str] | List[List[int]]
    max_tokens: int = about("May be 0 with `echo`.", 16)
    suffix: str | None = about("For a code model: the text after the gap.")
    echo: bool = False
    logprobs: int | None = about("How many of the likeliest tokens to list.")

    def inputs(self) -> list[Any]:
        prompt = self.prompt
        return (
            [prompt]
            if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
            else prompt
        )

    def requests(self, named: list[AdapterUse], infills: bool) -> list[Request]:
        """Editors send an empty suffix to any model, so that counts only where it `infills`."""
        if self.max_tokens == 0 and not self.echo:
            raise invalid("max_tokens", "may be 0 only with `echo`")
        if (self.model_extra or {}).get("tools"):
            raise invalid("tools", "need a chat; use /v1/chat/completions")
        inputs = self.inputs()
        if self.suffix is not None and (self.suffix or infills):
            if self.echo or not all(isinstance(prompt, str) for prompt in inputs):
                raise invalid("suffix", "needs `prompt` to be text, and `echo` to be false")
            inputs = [InfillPrompt(prompt, self.suffix) for prompt in inputs]
        return self._requests(
            inputs,
            named,
            max_tokens=self.max_tokens,
            top_logprobs=self.logprobs or 0,
            prompt_logprobs=self.echo and self.logprobs is not None,
        )


class Function(Document):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = Field(
        None, validation_alias=AliasChoices("parameters", "arguments")
    )


class Tool(Document):
    type: Literal["function"] = "function"
    function: Function


class CalledFunction(Document):
    name: str
    arguments: str | dict[str, Any] = ""


class PastCall(Document):
    id: str = ""
    function: CalledFunction


class Message(Document):
    role: str
    content: str | List[dict[str, Any]] = about('Text, or parts of the type "text".', "")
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
        return (self.model_extra or {}) | request.message(
            self.role, content, calls, self.reasoning, self.tool_call_id
        )


class ChatBody(Body):
    messages: List[Message] = Field(max_length=limits.MAX_MESSAGES)
    max_completion_tokens: int | None = about("Default: the rest of the context.")
    logprobs: bool = False
    top_logprobs: int = 0
    tools: List[Tool] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: str | Tool = about('"auto", "none", "required", or one tool.', "auto")
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = about("Passed to the chat template.")
    separate_reasoning: bool = about("If false, reasoning stays in `content`.", True)
    chat_template_kwargs: dict[str, Any] = about("More variables for the template.", {})
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @property
    def choice(self) -> ToolChoice | str:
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
            [request.Tool(own.name, own.description, own.parameters) for own in functions],
            self.choice,
            self.parallel_tool_calls,
            self.separate_reasoning,
        )

    def requests(self, named: list[AdapterUse]) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs `logprobs` to be true")
        newer = self.max_completion_tokens
        if (max_tokens := self.max_tokens if newer is None else newer) == 0:
            raise invalid("max_tokens", "must be at least 1")
        return self._requests(
            [self.chat()], named, max_tokens=max_tokens, top_logprobs=self.top_logprobs
        )
