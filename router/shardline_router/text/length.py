"""Deals with a text that is too long without tokenizing all of it, which would take some 300 bytes
of memory for each token. Windows of it are counted instead, until the answer is clear."""

from typing import NamedTuple

from shardline_router.core.errors import invalid
from shardline_router.core.limits import MIN_TEXT_BYTES
from shardline_router.text.tokenizer import Tokenizer

# In characters. Tokenizers cut long runs into threes or powers of two, which all divide this.
_WINDOW = 3 << 12
_TOKENS_PER_CUT = 16  # more than cutting a text in two can add to its count
_MARGIN_TOKENS = 1024  # this far from a cut, a text has the tokens that it had before
_BYTES_PER_TOKEN = 8  # about twice what real text has
_ALWAYS_COUNTED_BYTES = 512 << 10


class TokenLimit(NamedTuple):
    tokens: int
    name: str  # as an error describes it

    def check(self, count: int, field: str) -> None:
        if count > self.tokens:
            raise invalid(field, f"has more than {self.tokens} tokens, {self.name}; shorten it")


def check_length(tokenizer: Tokenizer, text: str, limit: TokenLimit, field: str) -> None:
    """Refuses a text that is surely over the limit. One that passes may still have a few tokens
    too many, but it is safe to tokenize."""
    size = len(text.encode())
    if size > max(_WINDOW, min(_BYTES_PER_TOKEN * limit.tokens, _ALWAYS_COUNTED_BYTES)):
        count = 0
        for start in range(0, len(text), _WINDOW):
            count += _count(tokenizer, text[start : start + _WINDOW])
            limit.check(count, field)
    check_bytes(text, limit.tokens, field)


def check_bytes(text: str, max_tokens: int, field: str) -> None:
    if len(text.encode()) > (max_bytes := max(MIN_TEXT_BYTES, _BYTES_PER_TOKEN * max_tokens)):
        raise invalid(field, f"may have at most {max_bytes} bytes of text; shorten it")


def shortened(tokenizer: Tokenizer, text: str, keep_tokens: int) -> str:
    """A text with the same opening, which may be a BOS, and the same last `keep_tokens`."""
    count = 0
    for start in reversed(range(2 * _WINDOW, len(text), _WINDOW)):
        count += _count(tokenizer, text[start : start + _WINDOW])
        if count > keep_tokens + _MARGIN_TOKENS:
            return text[:_WINDOW] + text[start:]
    return text


def _count(tokenizer: Tokenizer, window: str) -> int:
    return len(tokenizer.encode(window, False)) - _TOKENS_PER_CUT
