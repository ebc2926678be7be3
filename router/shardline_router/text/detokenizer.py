"""Incremental detokenization."""

import codecs
from collections.abc import Collection, Sequence

from shardline_router.text.tokenizer import Tokenizer


class Detokenizer:
    """Turns tokens into text in constant time each. It holds back an incomplete UTF-8 character."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        after: Sequence[int],
        skip_special: bool,
        keep_ids: Collection[int] = (),
    ) -> None:
        """`after` is the prompt. Special tokens in `keep_ids` are never skipped."""
        self._tokenizer, self._keep_ids = tokenizer, keep_ids
        self._skipped_ids = tokenizer.special_ids if skip_special else frozenset()
        self._at_start = not after
        # A prompt of ids may end inside a character.
        ending = b"".join(map(tokenizer.token_bytes, after[-3:]))
        self._partial = ending[codecs.utf_8_decode(ending, "replace")[1] :]

    def drop_partial_character(self) -> None:
        self._partial = b""

    def push(self, id: int) -> str:
        if id in self._skipped_ids and id not in self._keep_ids:
            return ""
        token_bytes = (
            self._tokenizer.first_token_bytes(id)
            if self._at_start
            else self._tokenizer.token_bytes(id)
        )
        self._at_start = self._at_start and id in self._tokenizer.special_ids
        data = self._partial + token_bytes
        text, used = codecs.utf_8_decode(data, "replace")
        self._partial = data[used:]
        return text
