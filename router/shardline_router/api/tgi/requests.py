"""Request bodies, and the requests that they stand for."""

from shardline_router.api.http.body import Document, Format, List, about
from shardline_router.core import request
from shardline_router.core.errors import invalid
from shardline_router.core.request import AdapterUse, Request

# As errors name them.
FIELDS = {
    "prompt": "inputs",
    "max_tokens": "max_new_tokens",
    "top_logprobs": "top_n_tokens",
    "constraint": "grammar",
    "adapters": "adapter_id",
    "n": "best_of",
}
_SAME_NAME = {
    "temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "frequency_penalty",
    "truncate", "seed", "priority",
}  # fmt: skip
_TOKENS_ASSURED = 1024


class Parameters(Document):
    do_sample: bool = about("Also implied by temperature, top_k, top_p and typical_p.", False)
    temperature: float | None = about("Default: 1.")
    top_k: int | None = about("Keeps this many tokens.")
    top_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = about("Times a token's share of the prompt and reply.")
    max_new_tokens: int | None = about("Default: the rest of the context.")
    stop: List[str] = about("Kept in the text.", [])
    truncate: int | None = about("Keeps this many of the prompt's last tokens.")
    seed: int | None = about("Default: random.", ge=0, lt=2**64)
    best_of: int = about("Gives the likeliest of this many.", 1)
    top_n_tokens: int = 0
    details: bool = False
    decoder_input_details: bool = about("Scores the prompt; see --enable-prefill-logprobs.", False)
    return_full_text: bool | None = about("Default: true on /, else false.")
    grammar: Format | None = None
    adapter_id: str | None = None
    priority: int | None = about("A lower number runs first. Default: 0.")
    watermark: bool = about("Refused if true.", False)

    @property
    def samples(self) -> bool:
        filters = (self.top_k, self.top_p, self.typical_p)
        warmed = self.temperature not in (None, 1)
        return self.do_sample or warmed or any(own is not None for own in filters)


class GenerateBody(Document):
    inputs: str
    parameters: Parameters = about("Leaving it out samples.", Parameters(do_sample=True))

    def check(self, streams: bool) -> None:
        own = self.parameters
        if not self.inputs:
            raise invalid("inputs", "cannot be empty")
        for name in ("temperature", "top_k", "max_new_tokens"):
            if (value := getattr(own, name)) is not None and not value > 0:
                raise invalid(name, "must be above 0")
        if own.watermark:
            raise invalid("watermark", "is not supported; leave it out")
        if streams and own.decoder_input_details:
            raise invalid("decoder_input_details", "is not supported in a stream")
        if own.best_of > 1 and not own.samples:
            raise invalid("best_of", "needs sampling; set `do_sample`")
        if own.best_of > 1 and own.seed is not None:
            raise invalid("seed", "must not be set when `best_of` is above 1")

    def requests(self, scores_prompt: bool) -> list[Request]:
        own = self.parameters
        settings = own.model_dump(include=_SAME_NAME, exclude_none=True)
        return request.choices(
            [self.inputs],
            own.best_of,
            **settings | ({} if own.samples else {"temperature": 0}),
            max_tokens=own.max_new_tokens,
            tokens_assured=_TOKENS_ASSURED,
            stop=[stop for stop in own.stop if stop],
            include_stop=True,
            skip_special_tokens=False,  # a stop string may be one
            relative_frequency=True,
            processed_logprobs=True,
            top_logprobs=own.top_n_tokens,
            prompt_logprobs=scores_prompt and own.decoder_input_details,
            constraint=own.grammar and own.grammar.constraint("grammar"),
            adapters=[AdapterUse(own.adapter_id)] if own.adapter_id else [],
        )


class CompatBody(GenerateBody):
    stream: bool = False
