import codecs
from collections.abc import Collection, Sequence

from shardline_router.text.tokenizer import Tokenizer


class Detokenizer:
    """Tokens to text, in constant time each. Part of a character waits for the rest of it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        after: Sequence[int],
        skip_special: bool,
        marks: Collection[int] = (),
    ) -> None:
        """`marks` are special tokens that are never skipped."""
        self._tokenizer, self._marks = tokenizer, marks
        self._hidden = tokenizer.special_ids if skip_special else frozenset()
        self._opening = not after
        # A prompt of ids may end inside a character.
        ending = b"".join(map(tokenizer.token_bytes, after[-3:]))
        self._partial = ending[codecs.utf_8_decode(ending, "replace")[1] :]

    def drop_partial_character(self) -> None:
        self._partial = b""

    def push(self, id: int) -> str:
        if id in self._hidden and id not in self._marks:
            return ""
        piece = (
            self._tokenizer.opening_token_bytes(id)
            if self._opening
            else self._tokenizer.token_bytes(id)
        )
        self._opening = self._opening and id in self._tokenizer.special_ids
        data = self._partial + piece
        text, used = codecs.utf_8_decode(data, "replace")
        self._partial = data[used:]
        return text
