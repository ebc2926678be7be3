"""Turns a `Request` into a `ProcessedInput`: chat template, tokenizer, checks and grammar."""

import array
import functools
import hashlib
import json
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shardline_router.adapters.adapter_set import AdapterSet
from shardline_router.core.errors import invalid, naming_input, renaming_fields
from shardline_router.core.limits import BYTES_PER_LISTED_TOKEN, check_reply_bytes
from shardline_router.core.request import Chat, InfillPrompt, Input, Request
from shardline_router.core.tiles import TileSpan
from shardline_router.engine import validation
from shardline_router.engine.chat_images import TEXT_ONLY, ChatImages
from shardline_router.generation.generation import ProcessedInput
from shardline_router.generation.output_format import OutputFormat
from shardline_router.generation.replay import replay
from shardline_router.grammar.compiler import Compiler
from shardline_router.grammar.matcher import Grammar
from shardline_router.grammar.token_filter import ThinkingBudget, TokenBans
from shardline_router.images.loader import OpenImage
from shardline_router.kv_cache.block_pool import extend_block_hashes
from shardline_router.replicas.handshake import ModelInfo
from shardline_router.runtime.workers import BYTES_PER_UNIT, INLINE_COST
from shardline_router.telemetry.calls import Call
from shardline_router.text import length
from shardline_router.text.chat_format import ChatFormat
from shardline_router.text.length import TokenLimit
from shardline_router.text.tokenizer import Tokenizer

# Each choice keeps a prompt token's id, and its share of a block hash and a block table entry.
_BYTES_PER_PROMPT_TOKEN = 48


class Prompt(NamedTuple):
    ids: list[int]
    text: str | None  # None if the input was token ids, or a prefix and a suffix


class InputProcessor:
    """Does all the work on an input that comes before scheduling.

    Slow work runs on a worker thread, and its memory is reserved from the call's allowance. Every
    method raises `RequestError` for an input that the model cannot take.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        compiler: Compiler,
        prefix_caching: bool,
        grammars: bool,
        images: ChatImages | None = None,
    ) -> None:
        self._has_grammars, self._images = grammars, images
        self._tokenizer, self._compiler, self._prefix_caching = tokenizer, compiler, prefix_caching

    async def process(
        self,
        requests: Sequence[Request],
        best_of: int,
        call: Call,
        model: ModelInfo,
        adapter_set: AdapterSet,
        stream: bool,
    ) -> list[ProcessedInput]:
        """Returns one result for each request. The `best_of` of one input share theirs,
        apart from those that are resumed."""
        allowance = call.allowance
        # As JSON, no tenant's `cache_salt` can spell another tenant's name.
        cache_scope = json.dumps([call.tenant.name, requests[0].cache_salt])
        salt = adapter_set.salt + self._caller_salt(cache_scope)
        bans = await self._token_bans(requests[0], call, model)
        grammars: dict[str, Grammar] = {}  # by source
        results: list[ProcessedInput] = []
        field = "top_logprobs" if requests[0].top_logprobs else "n"
        unreserved_tokens = prompt_logprobs_bytes = reply_bytes = 0
        for index, request in enumerate(requests):
            if index % best_of == 0:
                # Reserving prompt by prompt refuses an oversized call before it holds them all.
                allowance.reserve(unreserved_tokens * _BYTES_PER_PROMPT_TOKEN)
                unreserved_tokens = 0
                with naming_input(index // best_of if len(requests) > best_of else None):
                    (ids, text), images = await self._tokenize_prompt(request, call, model)
                    max_new_tokens = validation.max_new_tokens(
                        request, len(ids), model.limits, adapter_set.xlora is not None
                    )
                    tiles: tuple[TileSpan, ...] = ()
                    if images and self._images:
                        tiles = await self._images.spans(ids, images, cache_scope, allowance)
                    block_hashes = await _check_and_hash(request, ids, tiles, salt, call, model)
                output_format = OutputFormat(request, text, self._tokenizer, self._has_grammars)
                grammar = await self._compile_grammar(output_format, call, grammars)
                budget = self._thinking_budget(request, output_format, max_new_tokens)
                fingerprint = ""
                if request.resumable:
                    work = functools.partial(self._fingerprint, model, adapter_set, ids, images)
                    fingerprint = await allowance.run(len(ids) // 32, work)
                processed = ProcessedInput(
                    ids, salt, block_hashes, max_new_tokens, adapter_set, output_format, grammar,
                    bans, budget, tiles, bool(tiles) and model.info.tiles_see_ahead, fingerprint,
                )  # fmt: skip
            results.append(processed)
            unreserved_tokens += len(ids)
            prompt_logprobs_bytes += validation.prompt_logprobs_bytes(request, len(ids))
            reply_bytes += validation.min_unsent_bytes(request, len(ids), max_new_tokens, stream)
            check_reply_bytes(field, reply_bytes, allowance.budget.max_reply_bytes)
        allowance.reserve(unreserved_tokens * _BYTES_PER_PROMPT_TOKEN + prompt_logprobs_bytes)
        for choice, request in enumerate(requests):
            if request.received:
                results[choice] = await self._replay(request, choice, results[choice], call, model)
        return results

    async def tokenize(
        self, input: Input, add_special_tokens: bool | None, call: Call, limit: TokenLimit
    ) -> Prompt:
        """Serves a call that only tokenizes, and reserves the memory for listing the tokens."""
        prompt, _ = await self._encode(input, add_special_tokens, call, limit)
        limit.check(len(prompt.ids), validation.input_field(input))
        call.allowance.reserve(len(prompt.ids) * BYTES_PER_LISTED_TOKEN)
        await call.allowance.run(
            len(prompt.ids) // 4,
            lambda: validation.check_ids("token_ids", prompt.ids, self._tokenizer.vocab_size),
        )
        return prompt

    async def tokenize_with_offsets(
        self,
        text: str,
        add_special_tokens: bool,
        field: str,
        call: Call,
        limit: TokenLimit,
        render: Callable[[Iterator[tuple[int, int, int]]], bytes],
    ) -> bytes:
        """Returns what `render` makes of each token's id and its start and stop in the UTF-8.

        `render` runs in the same work item, so the tokenizer's large result never waits in a queue.
        """

        def work() -> bytes:
            length.check_length(self._tokenizer, text, limit, field)
            count, tokens = self._tokenizer.encode_with_offsets(text, add_special_tokens)
            limit.check(count, field)
            return render(tokens)

        rendered = await call.allowance.run(4 * _utf8_length(text), work)
        call.allowance.reserve(len(rendered))
        return rendered

    async def apply_chat_template(self, chat: Chat, call: Call) -> str:
        text, _ = await self._render(chat, call)
        return text

    async def _render(self, chat: Chat, call: Call) -> tuple[str, list[OpenImage]]:
        """Returns the prompt, and its images in the order in which it has their tokens."""
        if (template := self._tokenizer.template) is None:
            raise invalid(
                "messages", "need a chat template, and this model has none; send a prompt"
            )
        validation.check_tools(chat)
        # A template is a program and may take any time, so it never runs on the event loop.
        # It may also go through the text many times, so each byte counts as a whole unit.
        cost = INLINE_COST + call.request_bytes
        if chat.images:
            text, images = await self._render_with_images(chat, template, cost, call)
        else:
            text, images = await call.allowance.run(cost, lambda: template.render(chat)), []
        call.allowance.reserve(sys.getsizeof(text))
        return text, images

    async def _render_with_images(
        self, chat: Chat, template: ChatFormat, cost: int, call: Call
    ) -> tuple[str, list[OpenImage]]:
        given = chat.images
        if not (chat_images := self._images):
            raise invalid(given[0].field, TEXT_ONLY)
        opened = await chat_images.open(given, call.allowance)

        def work() -> tuple[str, list[OpenImage]]:
            text, order = template.render_with_images(chat_images.escaped(chat))
            images = [opened[index] for index in order]
            return chat_images.expanded(text, images), images

        image_bytes = sum(len(image.source) for image in given)  # which the template never sees
        return await call.allowance.run(max(cost - image_bytes, INLINE_COST + 1), work)

    def _caller_salt(self, cache_scope: str) -> bytes:
        """Its length differs from that of the adapters' salt, so one cannot pose as the other."""
        if not self._prefix_caching:  # A random salt keeps other calls from matching its blocks.
            return secrets.token_bytes(16)
        return hashlib.sha384(cache_scope.encode()).digest()

    def _fingerprint(
        self, model: ModelInfo, adapter_set: AdapterSet, ids: list[int], images: list[OpenImage]
    ) -> str:
        """Equal on routers that would go on with a reply to this prompt in the same way."""
        tokenizer = self._tokenizer
        served = model.info.fingerprint, adapter_set.salt, tokenizer.digest
        described = *served, tokenizer.tool_format.name, [image.digest for image in images]
        digest = hashlib.sha256(repr(described).encode())
        digest.update(array.array("i", ids))
        return digest.hexdigest()[:16]

    async def _replay(
        self, request: Request, choice: int, processed: ProcessedInput, call: Call, model: ModelInfo
    ) -> ProcessedInput:
        assert request.received
        ids, allowance = request.received.token_ids, call.allowance
        await allowance.run(
            len(ids) // 4, lambda: validation.check_ids("received.token_ids", ids, model.vocab_size)
        )
        block_size = model.limits.cache_config.block_size
        return await replay(request, choice, processed, self._tokenizer, block_size, allowance)

    async def _token_bans(self, request: Request, call: Call, model: ModelInfo) -> TokenBans | None:
        if not (request.bad_words or request.allowed_token_ids):
            return None
        # Each word is tokenized twice, and the tokenizer's calls have a fixed cost too.
        cost = sum(2 * _utf8_length(word) + 160 for word in request.bad_words)
        bans = await call.allowance.run(
            cost + len(request.allowed_token_ids),
            lambda: TokenBans(request, self._tokenizer, model.vocab_size),
        )
        call.allowance.reserve(bans.num_bytes)
        return bans

    def _thinking_budget(
        self, request: Request, output_format: OutputFormat, max_new_tokens: int
    ) -> ThinkingBudget | None:
        """None if the reply cannot spend the budget, as masks would slow it for nothing."""
        tokens = request.thinking_token_budget
        if tokens is None or tokens >= max_new_tokens or not output_format.reasoning_marks:
            return None
        return ThinkingBudget.of(
            tokens, output_format.reasoning_marks, output_format.reasoning_begun, self._tokenizer
        )

    async def _tokenize_prompt(
        self, request: Request, call: Call, model: ModelInfo
    ) -> tuple[Prompt, list[OpenImage]]:
        limit = TokenLimit(
            model.limits.max_input_tokens,
            "the limit that the context (--max-total-tokens) and --max-input-tokens set",
        )
        return await self._encode(
            request.input, request.add_special_tokens, call, limit, request.truncate
        )

    async def _encode(
        self,
        input: Input,
        add_special_tokens: bool | None,
        call: Call,
        limit: TokenLimit,
        truncate: int | None = None,
    ) -> tuple[Prompt, list[OpenImage]]:
        """Refuses a text that is far over the limit. The caller checks the exact length."""
        tokenizer, field = self._tokenizer, validation.input_field(input)
        add_special = add_special_tokens is not False
        images: list[OpenImage] = []
        if isinstance(input, Chat):  # The template writes the special tokens itself.
            input, images = await self._render(input, call)
            add_special = bool(add_special_tokens)

        def bounded(text: str) -> str:
            if truncate and truncate <= limit.tokens and not images:
                text = length.shortened(tokenizer, text, truncate)
                length.check_bytes(text, limit.tokens, field)
            else:
                length.check_length(tokenizer, text, limit, field)
            return text

        def work() -> list[int]:
            if isinstance(input, InfillPrompt):
                ids = tokenizer.encode_infill(
                    bounded(input.prefix), bounded(input.suffix), add_special
                )
            elif isinstance(input, str):
                ids = tokenizer.encode(bounded(input), add_special)
            else:
                ids = input
            if images and self._images:
                self._images.check_tokens(ids, images)
                if truncate:
                    name = "and a chat with images cannot be truncated"
                    TokenLimit(truncate, name).check(len(ids), field)
            return tokenizer.truncate_left(ids, truncate) if truncate else ids

        text = input if isinstance(input, str) else None
        texts = input if isinstance(input, InfillPrompt) else [text or ""]
        return Prompt(await call.allowance.run(sum(map(_utf8_length, texts)), work), text), images

    async def _compile_grammar(
        self, output_format: OutputFormat, call: Call, compiled: dict[str, Grammar]
    ) -> Grammar | None:
        """`compiled` holds the call's grammars by source, so that its prompts share them."""
        if not output_format.constrained:
            return None
        with renaming_fields(constraint=output_format.grammar_field):
            cost = INLINE_COST + 1 + call.request_bytes // BYTES_PER_UNIT  # never on the event loop
            source = await call.allowance.run(cost, output_format.grammar)
            if source not in compiled:
                compiled[source] = await self._compiler.compile(source, call.allowance)
        return compiled[source]


async def _check_and_hash(
    request: Request,
    ids: list[int],
    tiles: Sequence[TileSpan],
    salt: bytes,
    call: Call,
    model: ModelInfo,
) -> list[bytes]:
    """Checks the prompt's ids, and returns the hashes of its full blocks for the prefix cache."""

    def work() -> list[bytes]:
        validation.check_ids(validation.input_field(request.input), ids, model.vocab_size)
        hashes: list[bytes] = []
        extend_block_hashes(hashes, ids, model.limits.cache_config.block_size, salt, tiles)
        return hashes

    return await call.allowance.run(len(ids) // 4, work)


def _utf8_length(text: str) -> int:
    """The time to tokenize a text follows its bytes, not its characters."""
    return len(text) if text.isascii() else len(text.encode())
