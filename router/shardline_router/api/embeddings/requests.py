"""The bodies of the embedding, reranking and classifying routes, and what each asks for."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from shardline_router.api.http.body import JsonModel, List, documented
from shardline_router.core.errors import ErrorKind, RequestError, excerpt, invalid
from shardline_router.core.pooling import ClassifyRequest, EmbedRequest, Pair, RerankRequest

Inputs = str | List[int] | List[str | List[int]]
TextOrPair = Annotated[List[str], Field(min_length=1, max_length=2)]

_INPUTS_HELP = "A text, a list of token ids with the special tokens, or a list of either."
_DIMENSIONS_HELP = "Keeps this many leading numbers of each vector, before normalizing."
_RAW_SCORES_HELP = "Gives the logits."
_TOP_N_HELP = "Returns only this many of the best. 0 returns all."
_MAX_RANK_FIELDS = 32
# For each `input_type`, the names under which checkpoints keep its prompt.
_PROMPT_NAMES = {
    **dict.fromkeys(("query", "search_query"), ("query",)),
    **dict.fromkeys(("document", "passage", "search_document"), ("document", "passage", "corpus")),
}


class PoolBody(JsonModel):
    # The body's names for the fields that the engine's errors name.
    field_names: ClassVar[dict[str, str]] = {"max_tokens": "truncate_prompt_tokens"}

    model: str | None = documented("By default, the first served model that has this task.")
    truncate: bool = documented("Cuts an input that is too long, instead of refusing it.", False)
    truncation_direction: Literal["right", "left", "Right", "Left"] = documented(
        "The end that loses tokens.", "right"
    )
    truncate_prompt_tokens: int | None = documented(
        "vLLM's: cuts each input to this many tokens, or with -1 to the model's limit."
    )
    truncation_side: Literal["right", "left"] | None = documented("vLLM's `truncation_direction`.")
    prompt_name: str | None = documented("One of the checkpoint's prompts, to put before a text.")
    add_special_tokens: bool = True
    priority: int = documented("A call with a lower value runs first.", 0)

    def _settings(self) -> dict[str, Any]:
        count = self.truncate_prompt_tokens
        return {
            "truncate": self.truncate or count is not None,
            "truncation_side": self.truncation_side or self.truncation_direction.lower(),
            "max_tokens": None if count == -1 else count,
            "prompt_name": self.prompt_name,
            "add_special_tokens": self.add_special_tokens,
            "priority": self.priority,
        }


class EmbeddingsBody(PoolBody):
    field_names = PoolBody.field_names | {"inputs": "input"}

    input: Inputs = documented(_INPUTS_HELP, ...)
    encoding_format: Literal["float", "base64"] = documented("base64 holds float32.", "float")
    dimensions: int | None = documented(_DIMENSIONS_HELP)
    normalize: bool | None = documented("Scales to length 1. By default the checkpoint decides.")
    input_type: str | None = documented(
        "`query` or `document`: uses the checkpoint's prompt for that, if it has one."
    )

    def request(self) -> EmbedRequest:
        return EmbedRequest(
            _listed(self.input),
            self.dimensions,
            self.normalize,
            preferred_prompts=_PROMPT_NAMES.get(self.input_type or "", ()),
            **self._settings(),
        )


class TeiEmbedBody(PoolBody):
    inputs: Inputs = documented(_INPUTS_HELP, ...)
    dimensions: int | None = documented(_DIMENSIONS_HELP)
    normalize: bool = documented("Scales each vector to length 1.", True)

    def request(self) -> EmbedRequest:
        inputs = _listed(self.inputs)
        return EmbedRequest(inputs, self.dimensions, self.normalize, **self._settings())


class RerankBody(PoolBody):
    field_names = PoolBody.field_names | {
        "max_document_tokens": "max_tokens_per_doc",
        "max_query_tokens": "max_tokens_per_query",
        "prompt": "instruction",
    }

    query: str
    documents: List[str | dict[str, Any]] = documented("Texts, or objects that have a `text`.", ...)
    top_n: int | None = documented(_TOP_N_HELP)
    return_documents: bool = True
    rank_fields: List[str] = documented("The keys of an object that the model reads.", [])
    max_tokens_per_doc: int | None = documented(
        "Cuts each document to this many tokens, and implies `truncate`."
    )
    max_tokens_per_query: int | None = documented("Cuts the query to this many tokens.")
    instruction: str | None = documented("A prompt to use in place of the checkpoint's.")
    raw_scores: bool = documented(_RAW_SCORES_HELP, False)

    def request(self) -> RerankRequest:
        if len(self.rank_fields) > _MAX_RANK_FIELDS or len({*self.rank_fields}) < len(
            self.rank_fields
        ):
            raise invalid("rank_fields", f"may have at most {_MAX_RANK_FIELDS} keys, each once")
        settings = self._settings()
        # Cohere's clients ask for truncation in this way, often with more than the model takes.
        settings["truncate"] |= bool(self.max_tokens_per_doc)
        return RerankRequest(
            self.query,
            [self._text(index, document) for index, document in enumerate(self.documents)],
            self.top_n,
            self.max_tokens_per_query,
            self.max_tokens_per_doc,
            raw_scores=self.raw_scores,
            prompt=self.instruction,
            **settings,
        )

    def _text(self, index: int, document: str | dict[str, Any]) -> str:
        if isinstance(document, str):
            return document
        texts = []
        for key in self.rank_fields or ["text"]:
            if not isinstance(text := document.get(key), str):
                reason = f"needs a string as its {excerpt(key)}, or other `rank_fields`"
                raise RequestError(ErrorKind.INVALID, reason, "documents", index=index)
            texts.append(f"{key}: {text}" if len(self.rank_fields) > 1 else text)
        return "\n".join(texts)


class TeiRerankBody(PoolBody):
    field_names = PoolBody.field_names | {"documents": "texts"}

    query: str
    texts: List[str]
    raw_scores: bool = documented(_RAW_SCORES_HELP, False)
    return_text: bool = False
    top_n: int | None = documented(_TOP_N_HELP)  # not TEI's, but LiteLLM sends it

    def request(self) -> RerankRequest:
        return RerankRequest(
            self.query, self.texts, self.top_n, raw_scores=self.raw_scores, probabilities=True,
            **self._settings(),
        )  # fmt: skip


class PredictBody(PoolBody):
    inputs: str | TextOrPair | List[TextOrPair] = documented(
        "A text, a pair of texts, or a list of lists that each have one text or a pair.", ...
    )
    raw_scores: bool = documented(_RAW_SCORES_HELP, False)

    @property
    def is_batch(self) -> bool:
        return isinstance(self.inputs, list) and all(isinstance(e, list) for e in self.inputs[:1])

    def request(self) -> ClassifyRequest:
        entries: Any = self.inputs if self.is_batch else [self.inputs]
        inputs = [e if isinstance(e, str) else Pair(*e) if len(e) == 2 else e[0] for e in entries]
        return ClassifyRequest(
            inputs, raw_scores=self.raw_scores, probabilities=True, **self._settings()
        )


def _listed(inputs: Any) -> Sequence[str | list[int]]:
    is_one = isinstance(inputs, str) or (inputs and isinstance(inputs[0], int))
    return [inputs] if is_one else inputs
