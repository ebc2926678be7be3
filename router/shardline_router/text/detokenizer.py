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
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._opening = not after
        # A prompt of ids may end inside a character.
        self._utf8.decode(b"".join(map(tokenizer.piece, after[-3:])))

    def drop_partial_character(self) -> None:
        self._utf8.reset()

    def push(self, id: int) -> str:
        if id in self._hidden and id not in self._marks:
            return ""
        piece = self._tokenizer.opening_piece(id) if self._opening else self._tokenizer.piece(id)
        self._opening = self._opening and id in self._tokenizer.special_ids
        return self._utf8.decode(piece)
