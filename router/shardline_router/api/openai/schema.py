"""Request bodies. Unknown keys are ignored, and null means unset; ranges are checked later."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from shardline_router.errors import Kind, RequestError, excerpt, invalid
from shardline_router.request import AdapterUse, Chat, Gap, Input, Request

_SAME_NAME = {
    "add_special_tokens", "min_tokens", "stop_token_ids", "ignore_eos", "skip_special_tokens",
    "temperature", "top_p", "min_p", "typical_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "freeze_scalings_after", "scalings",
}  # fmt: skip
# Ignoring one of these would give an answer to another question.
_UNSUPPORTED = (
    "structured_outputs", "guided_json", "guided_regex", "guided_choice",
    "guided_grammar", "functions", "use_beam_search",
)  # fmt: skip

Ids = Annotated[list[int], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]


class Document(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            data = from_json(body)
        except ValueError as error:
            raise RequestError(Kind.INVALID, f"the body is not valid JSON: {error}") from None
        if not isinstance(data, dict):
            raise RequestError(Kind.INVALID, "the body must be a JSON object")
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            # The rest of a location may be the name of a union's member.
            path = [str(part) for part in first["loc"] if part != "str" and "[" not in str(part)]
            raise invalid(".".join(path), f"is not valid: {first['msg']}") from None


class Use(Document):
    name: str
    weight: float = 1.0
    first_layer: int = 0
    last_layer: int | None = None


class StreamOptions(Document):
    include_usage: bool = False


class Body(Document):
    model: str | None = None
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: dict[str, Any] = {}
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | Texts = []
    stop_token_ids: Ids | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    temperature: float | None = None
    top_k: int = 0
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] = {}
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    adapters: Annotated[list[Use], Field(fail_fast=True)] = []
    freeze_scalings_after: int | None = None
    scalings: bool = False

    @classmethod
    def parse(cls, body: bytes) -> Self:
        parsed = super().parse(body)
        data = parsed.model_extra or {}
        for name in _UNSUPPORTED:
            if data.get(name):
                raise invalid(name, "is not supported; leave it out")
        if data.get("tools") and data.get("tool_choice") != "none":
            raise invalid("tools", "are not supported; leave them out")
        if data.get("best_of") not in (None, 1, parsed.n):
            raise invalid("best_of", "is not supported; use `n`")
        if parsed.response_format.get("type", "text") != "text":
            raise invalid("response_format", 'supports only the type "text"')
        return parsed

    def _requests(
        self, inputs: list[Input], named: list[AdapterUse], **settings: Any
    ) -> list[Request]:
        """`n` for each input. A seed counts up by choice, or they would all be alike."""
        settings |= self.model_dump(include=_SAME_NAME, exclude_none=True)
        settings |= {
            "stop": [s for s in ([self.stop] if isinstance(self.stop, str) else self.stop) if s],
            "adapters": named
            + [AdapterUse(u.name, u.weight, u.first_layer, u.last_layer) for u in self.adapters],
            "include_stop": self.include_stop_str_in_output,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "logit_bias": dict(map(_bias, self.logit_bias.items())),
        }
        return [
            Request(input, seed=None if self.seed is None else self.seed + i, **settings)
            for input in inputs
            for i in range(self.n)
        ]


def _bias(entry: tuple[str, Any]) -> tuple[int, float]:
    try:
        if type(entry[1]) in (int, float):
            return int(entry[0]), float(entry[1])
    except (ValueError, OverflowError):
        pass
    raise invalid("logit_bias", f"must map token ids to numbers, but has {excerpt(entry)}")


class CompletionBody(Body):
    prompt: str | Ids | Texts | Annotated[list[Ids], Field(fail_fast=True)]
    max_tokens: int = 16
    suffix: str | None = None
    echo: bool = False
    logprobs: int | None = None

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
        inputs = self.inputs()
        if self.suffix is not None and (self.suffix or infills):
            if self.echo or not all(isinstance(prompt, str) for prompt in inputs):
                raise invalid("suffix", "needs `prompt` to be text, and `echo` to be false")
            inputs = [Gap(prompt, self.suffix) for prompt in inputs]
        return self._requests(
            inputs,
            named,
            max_tokens=self.max_tokens,
            top_logprobs=self.logprobs or 0,
            prompt_logprobs=self.echo and self.logprobs is not None,
        )


class Message(Document):
    role: str
    content: str | Annotated[list[dict[str, Any]], Field(fail_fast=True)] = ""

    def for_template(self) -> dict[str, Any]:
        content = self.content
        if not isinstance(content, str):
            if not all(p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
                raise invalid("messages", 'may only have content parts of the type "text"')
            content = "\n".join(part["text"] for part in content)
        role = "system" if self.role == "developer" else self.role
        return (self.model_extra or {}) | {"role": role, "content": content}


class ChatBody(Body):
    messages: Annotated[list[Message], Field(fail_fast=True)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def requests(self, named: list[AdapterUse]) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs `logprobs` to be true")
        newer = self.max_completion_tokens
        if (max_tokens := self.max_tokens if newer is None else newer) == 0:
            raise invalid("max_tokens", "must be at least 1")
        chat = Chat(
            [message.for_template() for message in self.messages],
            self.add_generation_prompt,
            self.continue_final_message,
            self.chat_template_kwargs,
        )
        return self._requests([chat], named, max_tokens=max_tokens, top_logprobs=self.top_logprobs)
