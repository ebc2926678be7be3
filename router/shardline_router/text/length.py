"""Refuses or shortens an overlong text without tokenizing all of it at once.

Tokenizing takes some 300 bytes of memory for each token. These functions count the tokens in one
window of the text at a time instead, until the answer is clear.
"""

from typing import NamedTuple

from shardline_router.core.errors import too_long
from shardline_router.core.limits import MIN_TEXT_BYTES
from shardline_router.text.tokenizer import Tokenizer

# In characters. Tokenizers split long runs into threes or powers of two, which all divide this.
_WINDOW = 3 << 12
_TOKENS_PER_CUT = 16  # Cutting a text in two adds fewer tokens than this.
_MARGIN_TOKENS = 1024  # A cut does not change the tokens that are this far from it.
_BYTES_PER_TOKEN = 8  # about twice the average of real text
_ALWAYS_COUNTED_BYTES = 512 << 10  # A longer text is counted in windows whatever the limit.


class TokenLimit(NamedTuple):
    tokens: int
    name: str  # as an error describes it

    def check(self, count: int, field: str) -> None:
        if count > self.tokens:
            reason = f"has more than {self.tokens} tokens, {self.name}; shorten it"
            raise too_long(field, reason, count, self.tokens)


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
    size, max_bytes = len(text.encode()), max(MIN_TEXT_BYTES, _BYTES_PER_TOKEN * max_tokens)
    if size > max_bytes:
        reason = f"may have at most {max_bytes} bytes of text; shorten it"
        raise too_long(field, reason, size // _BYTES_PER_TOKEN + 1, max_tokens)


def shortened(tokenizer: Tokenizer, text: str, keep_tokens: int) -> str:
    """Drops the text's middle. It keeps the start, which may be a BOS, and the last tokens."""
    count = 0
    for start in reversed(range(2 * _WINDOW, len(text), _WINDOW)):
        count += _count(tokenizer, text[start : start + _WINDOW])
        if count > keep_tokens + _MARGIN_TOKENS:
            return text[:_WINDOW] + text[start:]
    return text


def beginning(tokenizer: Tokenizer, text: str, keep_tokens: int) -> str:
    """Drops the text's end, without changing its first `keep_tokens` tokens."""
    count = 0
    for start in range(0, len(text) - _WINDOW, _WINDOW):
        count += _count(tokenizer, text[start : start + _WINDOW])
        if count > keep_tokens + _MARGIN_TOKENS:
            return text[: start + _WINDOW]
    return text


def first_tokens(tokenizer: Tokenizer, text: str, count: int, field: str) -> str:
    """The part of the text that its first `count` tokens cover."""
    text = beginning(tokenizer, text, count)
    check_bytes(text, 0, field)
    return text[: tokenizer.end_of_token(text, count)]


def is_short(text: str) -> bool:
    """Whether the text is cheap to tokenize, whatever the limit."""
    return len(text) <= _WINDOW


def _count(tokenizer: Tokenizer, window: str) -> int:
    """A lower bound on the tokens that the window has as part of its whole text."""
    return len(tokenizer.encode(window, False)) - _TOKENS_PER_CUT
