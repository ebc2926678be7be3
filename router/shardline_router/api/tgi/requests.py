"""TGI's request bodies, and their translation to `Request`s."""

from shardline_router.api.http.body import Format, JsonModel, List, documented
from shardline_router.core import request
from shardline_router.core.errors import invalid
from shardline_router.core.request import AdapterUse, Request

# Maps the engine's field names to TGI's, for errors.
FIELD_NAMES = {
    "prompt": "inputs",
    "max_tokens": "max_new_tokens",
    "top_logprobs": "top_n_tokens",
    "constraint": "grammar",
    "adapters": "adapter_id",
    "n": "best_of",
}
# These fields are copied to the `Request` field of the same name.
_SAME_NAME = {
    "temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "frequency_penalty",
    "truncate", "seed", "priority",
}  # fmt: skip
_MIN_TOKENS_TO_CLAMP = 1024


class Parameters(JsonModel):
    do_sample: bool = documented("Also implied by temperature, top_k, top_p and typical_p.", False)
    temperature: float | None = documented("Default: 1.")
    top_k: int | None = documented("Samples among this many of the likeliest tokens.")
    top_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = documented(
        "Scaled by a token's share of the prompt and reply."
    )
    max_new_tokens: int | None = documented("Default: the rest of the context.")
    stop: List[str] = documented("Strings that end the reply. They stay in its text.", [])
    truncate: int | None = documented("Keeps this many of the prompt's last tokens.")
    seed: int | None = documented("Default: random.", ge=0, lt=2**64)
    best_of: int = documented("Generates this many replies, and returns the likeliest.", 1)
    top_n_tokens: int = 0
    details: bool = False
    decoder_input_details: bool = documented(
        "Scores the prompt; see --enable-prefill-logprobs.", False
    )
    return_full_text: bool | None = documented("Default: true on /, else false.")
    grammar: Format | None = None
    adapter_id: str | None = None
    priority: int | None = documented("A lower number runs first. Default: 0.")
    watermark: bool = documented("Refused if true.", False)

    @property
    def samples(self) -> bool:
        filters = (self.top_k, self.top_p, self.typical_p)
        has_temperature = self.temperature not in (None, 1)
        return self.do_sample or has_temperature or any(value is not None for value in filters)


class GenerateBody(JsonModel):
    inputs: str
    parameters: Parameters = documented(
        "If left out, `do_sample` is true.", Parameters(do_sample=True)
    )

    def check(self, stream: bool) -> None:
        """Applies the rules that only TGI has. The engine checks the rest."""
        parameters = self.parameters
        if not self.inputs:
            raise invalid("inputs", "cannot be empty")
        for name in ("temperature", "top_k", "max_new_tokens"):
            if (value := getattr(parameters, name)) is not None and not value > 0:
                raise invalid(name, "must be above 0")
        if parameters.watermark:
            raise invalid("watermark", "is not supported; leave it out")
        if stream and parameters.decoder_input_details:
            raise invalid("decoder_input_details", "is not supported in a stream")
        if parameters.best_of > 1 and not parameters.samples:
            raise invalid("best_of", "needs sampling; set `do_sample`")
        if parameters.best_of > 1 and parameters.seed is not None:
            raise invalid("seed", "must not be set when `best_of` is above 1")

    def requests(self, prefill_logprobs: bool) -> list[Request]:
        parameters = self.parameters
        settings = parameters.model_dump(include=_SAME_NAME, exclude_none=True)
        return request.expand_choices(
            [self.inputs],
            parameters.best_of,
            **settings | ({} if parameters.samples else {"temperature": 0}),
            max_tokens=parameters.max_new_tokens,
            min_tokens_to_clamp=_MIN_TOKENS_TO_CLAMP,
            stop=[stop for stop in parameters.stop if stop],
            include_stop=True,
            skip_special_tokens=False,  # A stop string may be a special token.
            relative_frequency=True,
            processed_logprobs=True,
            top_logprobs=parameters.top_n_tokens,
            prompt_logprobs=prefill_logprobs and parameters.decoder_input_details,
            constraint=parameters.grammar and parameters.grammar.constraint("grammar"),
            adapters=[AdapterUse(parameters.adapter_id)] if parameters.adapter_id else [],
        )


# The body of POST /, which streams or not according to `stream`.
class CompatBody(GenerateBody):
    stream: bool = False
