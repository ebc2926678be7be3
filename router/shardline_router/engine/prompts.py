"""Turns a request's input into token ids, within its call's allowance."""

import sys
from typing import NamedTuple

from shardline_router.core.errors import invalid
from shardline_router.core.request import Chat, InfillPrompt, Input
from shardline_router.engine import validation
from shardline_router.runtime.workers import INLINE_SIZE
from shardline_router.telemetry.calls import Call
from shardline_router.text import length
from shardline_router.text.tokenizer import Tokenizer


class Prompt(NamedTuple):
    ids: list[int]
    text: str | None  # None if it was never one text


class Prompts:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    async def tokenize(
        self,
        input: Input,
        add_special_tokens: bool | None,
        call: Call,
        limit: length.TokenLimit,
        truncate: int | None = None,
    ) -> Prompt:
        """Refuses a text that is far over the limit; the caller checks the exact length."""
        tokenizer, field = self._tokenizer, validation.input_field(input)
        special = add_special_tokens is not False
        if isinstance(input, Chat):
            input, special = await self.render(input, call), bool(add_special_tokens)

        def fitted(text: str) -> str:
            if truncate and truncate <= limit.tokens:
                text = length.shortened(tokenizer, text, truncate)
                length.check_bytes(text, limit.tokens, field)
            else:
                length.check_length(tokenizer, text, limit, field)
            return text

        def work() -> list[int]:
            if isinstance(input, InfillPrompt):
                ids = tokenizer.gap(fitted(input.prefix), fitted(input.suffix), special)
            else:
                ids = tokenizer.encode(fitted(input), special) if isinstance(input, str) else input
            return tokenizer.last(ids, truncate) if truncate else ids

        text = input if isinstance(input, str) else None
        texts = input if isinstance(input, InfillPrompt) else [text or ""]
        return Prompt(await call.allowance.run(sum(map(text_size, texts)), work), text)

    async def render(self, chat: Chat, call: Call) -> str:
        if (template := self._tokenizer.template) is None:
            raise invalid(
                "messages", "need a chat template, and this model has none; send a prompt"
            )
        validation.check_tools(chat)
        # Never on the event loop: a template is a program, and may take any time.
        size = INLINE_SIZE + call.request_bytes
        text = await call.allowance.run(size, lambda: template.render(chat))
        call.allowance.take(sys.getsizeof(text))
        return text


def text_size(text: str) -> int:
    """The work of tokenizing it, which goes by its UTF-8 bytes."""
    return len(text) if text.isascii() else len(text.encode())
