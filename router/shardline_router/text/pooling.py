"""Turns the texts and pairs of a pooling call into tokens, as sentence-transformers does.

The tokenizer's own truncation is a setting that all threads share. So texts are tokenized bare,
and are cut and given their special tokens here.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from shardline_proto.pooling_files import Pooling
from shardline_router.core.errors import RequestError, excerpt, invalid, too_long
from shardline_router.core.pooling import Pair, PoolRequest
from shardline_router.text import length
from shardline_router.text.chat_template import ChatTemplate
from shardline_router.text.tokenizer import Tokenizer

Input = str | Pair | list[int]


class TokenizedInput(NamedTuple):
    ids: "array[int]"  # int32
    second_segment: int  # where the token type becomes 1; the length if it never does
    skipped: int = 0  # how many leading tokens the pooling leaves out


class Frame(NamedTuple):
    """The special tokens that a tokenizer's post-processor puts around one text, or two."""

    before: list[int]
    between: list[int]
    after: list[int]
    # How many of `between` have the token type 0, if the rest of the pair has the type 1.
    first_type_count: int | None = None

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    @classmethod
    def of(cls, tokenizer: Tokenizer, pair: bool) -> "Frame":
        encoding = tokenizer.post_processed("a", "b" if pair else None)
        ids, types = encoding.ids, encoding.type_ids
        first, second = (
            [at for at, text in enumerate(encoding.sequence_ids) if text == index]
            for index in (0, int(pair))
        )
        if not (first and second):  # The tokenizer drops what is not in its vocabulary.
            return cls([], [], [])
        between = slice(first[-1] + 1, second[0])
        count = types[between].count(0) if pair and types[second[0]] else None
        return cls(ids[: first[0]], ids[between], ids[second[-1] + 1 :], count)


class PoolingFormat:
    """How one checkpoint reads its inputs. It does not change, so any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, settings: Pooling) -> None:
        self.settings = settings
        self.tokenizer = tokenizer.lower_casing() if settings.lower_case else tokenizer
        self.single, self.pair = Frame.of(tokenizer, False), Frame.of(tokenizer, True)
        template = tokenizer.template_program
        is_decoder_reranker = settings.task == "classify" and settings.modes == ("lasttoken",)
        self.pair_template = template if is_decoder_reranker and _renders_pairs(template) else None

    def prompt(self, request: PoolRequest) -> str:
        prompts, name = self.settings.prompts, request.prompt_name
        if request.prompt is not None:
            return request.prompt
        if name is not None and name not in prompts:
            known = ", ".join(map(repr, prompts))
            advice = f"choose from {known}" if known else "it has none, so leave the field out"
            raise invalid(
                "prompt_name", f"is {excerpt(name)}, not a prompt of this model; {advice}"
            )
        names = (name, *request.preferred_prompts, self.settings.default_prompt_name)
        return next((prompts[name] for name in names if name in prompts), "")


class InputEncoder:
    """Encodes the inputs of one call. Errors name `field`, and the input's index."""

    def __init__(
        self,
        format: PoolingFormat,
        request: PoolRequest,
        field: str,
        max_tokens: int,
        vocab_size: int,
    ) -> None:
        self._format, self._tokenizer, self._field = format, format.tokenizer, field
        self._truncate, self._cuts_left = request.truncate, request.truncation_side == "left"
        self._max_tokens, self._vocab_size = max_tokens, vocab_size
        self._add_special = request.add_special_tokens
        bare = Frame([], [], [])
        self._single = format.single if self._add_special else bare
        self._pair = format.pair if self._add_special else bare
        self._prompt = format.prompt(request)
        length.check_length(self._tokenizer, self._prompt, _limit(max_tokens), "prompt")
        self._skipped = 0
        if self._prompt and not format.settings.include_prompt:
            self._skipped = len(self._single.before) + self._count(self._prompt)
        self._template_ends: tuple[int, int] | None = None
        # A reranker's query is in every pair, and may be huge. These keep the work on it from one
        # pair to the next: the query with its text for the tokenizer, and that text's ids.
        self._last_first: tuple[str, str] | None = None
        self._kept_ids: dict[str, list[int]] = {}

    def encode(self, inputs: Sequence[Input], first_index: int) -> list[TokenizedInput]:
        index = first_index
        try:
            texts = []
            for index, input in enumerate(inputs, first_index):  # noqa: B007 - for the error
                texts.append(self._texts(input))
            new = list({text for group in texts for text in group} - self._kept_ids.keys())
            ids = self._kept_ids | dict(zip(new, self._tokenizer.encode_bare(new), strict=True))
            self._kept_ids = {text: ids[text] for text in texts[-1][:1]}
            results = []
            for index, input in enumerate(inputs, first_index):
                parts = [ids[text] for text in texts[index - first_index]]
                results.append(self._assemble(input, parts))
        except RequestError as error:
            raise RequestError(
                error.kind, error.reason, error.field, error.context_overflow, index
            ) from None
        return results

    def _texts(self, input: Input) -> list[str]:
        if isinstance(input, list):
            return []
        if isinstance(input, str):
            return [self._bounded(self._prompt + input)]
        has_template = self._format.pair_template is not None
        if not self._last_first or self._last_first[0] != input.first:
            prompt = "" if has_template else self._prompt
            self._last_first = input.first, self._bounded(prompt + input.first)
        pair = Pair(self._last_first[1], self._bounded(input.second))
        return [self._render(pair)] if has_template else list(pair)

    def _bounded(self, text: str) -> str:
        """Refuses or shortens a text that is far too long, so that it is safe to tokenize."""
        if length.is_short(text):
            return text
        if not self._truncate:
            length.check_length(self._tokenizer, text, _limit(self._max_tokens), self._field)
            return text
        shorten = length.shortened if self._cuts_left else length.beginning
        text = shorten(self._tokenizer, text, self._max_tokens)
        length.check_bytes(text, self._max_tokens, self._field)
        return text

    def _assemble(self, input: Input, parts: list[list[int]]) -> TokenizedInput:
        frame = self._single
        if isinstance(input, list):
            self._check_ids(input)
            return self._with_ends(input, len(frame.before), len(frame.after))
        if isinstance(input, str):
            ids = frame.before + parts[0] + frame.after
            return self._with_ends(ids, len(frame.before), len(frame.after), self._skipped)
        if self._format.pair_template:
            return self._with_ends(parts[0], *self._template_lengths())
        return self._join(*parts)

    def _with_ends(self, ids: list[int], head: int, tail: int, skipped: int = 0) -> TokenizedInput:
        """Truncating spares the first `head` and the last `tail` tokens."""
        if not ids:
            raise invalid(self._field, "has no tokens; send a text that is not empty")
        if excess := self._excess(len(ids), head + tail):
            start = head if self._cuts_left else len(ids) - tail - excess
            ids = ids[:start] + ids[start + excess :]
        return TokenizedInput(array("i", ids), len(ids), min(skipped, len(ids) - 1))

    def _join(self, first: list[int], second: list[int]) -> TokenizedInput:
        frame = self._pair
        if self._excess(len(first) + len(second) + frame.size, frame.size):
            # As in transformers' `longest_first`, a text is cut only down to the other's length.
            budget = self._max_tokens - frame.size
            shorter = min(len(first), len(second), budget // 2)
            count = shorter if len(first) <= len(second) else budget - shorter
            first, second = self._cut(first, count), self._cut(second, budget - count)
        result = self._with_ends(frame.before + first + frame.between + second + frame.after, 0, 0)
        if frame.first_type_count is None:
            return result
        return TokenizedInput(result.ids, len(frame.before) + len(first) + frame.first_type_count)

    def _cut(self, ids: list[int], count: int) -> list[int]:
        return ids[len(ids) - count :] if self._cuts_left else ids[:count]

    def _excess(self, count: int, num_fixed: int) -> int:
        """How many tokens an input must lose. `num_fixed` of its `count` tokens have to stay."""
        limit = self._max_tokens
        if count <= limit:
            return 0
        if not self._truncate:
            reason = f"has {count} tokens, but the limit is {limit}; shorten it, or set `truncate`"
            raise too_long(self._field, reason, count, limit)
        if num_fixed >= limit:
            raise invalid(
                self._field,
                f"cannot be cut to {limit} tokens, as the model's format takes {num_fixed}",
            )
        return count - limit

    def _check_ids(self, ids: list[int]) -> None:
        """Another tokenizer's ids would give a vector that looks fine and means nothing. They show
        by lacking the special tokens, which the model's own tokenizer always adds."""
        before, _, after, _ = self._single
        if ids[: len(before)] != before or ids[len(ids) - len(after) :] != after:
            frame = ", ".join(map(str, [*before, "...", *after]))
            problem = f"lacks this model's special tokens, [{frame}]"
        elif ids and not 0 <= min(ids) <= max(ids) < self._vocab_size:
            problem = f"has a token id outside 0 to {self._vocab_size - 1}"
        else:
            return
        raise invalid(
            self._field,
            f"{problem}; send text, or ids from the model's own tokenizer. LangChain's "
            "OpenAIEmbeddings sends OpenAI's ids unless it has check_embedding_ctx_length=False",
        )

    def _render(self, pair: Pair) -> str:
        assert self._format.pair_template
        try:
            return _render(self._format.pair_template, self._prompt, pair)
        except Exception as error:  # a template may raise anything
            raise invalid(self._field, f"fails in the template: {excerpt(str(error))}") from None

    def _template_lengths(self) -> tuple[int, int]:
        """How many tokens the template writes before the query, and after the document."""
        if self._template_ends is None:
            samples = [self._render(Pair(text, text)) for text in ("0", "x y z")]
            one, other = self._tokenizer.encode_bare(samples)
            self._template_ends = _num_alike(one, other), _num_alike(one[::-1], other[::-1])
        return self._template_ends

    def _count(self, text: str) -> int:
        return len(self._tokenizer.encode_bare([text])[0])


def _num_alike(one: list[int], other: list[int]) -> int:
    """The length of their common beginning."""
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)


def _limit(max_tokens: int) -> length.TokenLimit:
    return length.TokenLimit(max_tokens, "the limit without `truncate`")


def _render(template: ChatTemplate, prompt: str, pair: Pair) -> str:
    """These are the roles that sentence-transformers and vLLM give a reranker's template."""
    turns = [("system", prompt)] * bool(prompt) + [("query", pair.first), ("document", pair.second)]
    return template.render([{"role": role, "content": text} for role, text in turns], {}, False)


def _renders_pairs(template: ChatTemplate | None) -> bool:
    """False for a chat template that a reranker only inherited, and that drops these roles."""
    pair = Pair("QUERY-PROBE", "DOCUMENT-PROBE")
    try:
        text = _render(template, "", pair) if template else ""
    except Exception:  # a template may raise anything
        return False
    return pair.first in text and pair.second in text
