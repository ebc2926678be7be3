"""`allowed_token_ids`, `bad_words` and `thinking_token_budget`, as changes to a token mask.

A mask here is an integer whose bit i is set if token i is allowed.
"""

import codecs
import enum
from collections.abc import Collection, Iterable
from typing import NamedTuple

from shardline_router.core.errors import RequestError, invalid
from shardline_router.core.request import Request
from shardline_router.text.tokenizer import Tokenizer

_BYTES_PER_WORD_TOKEN = 100


def mask_of(ids: Iterable[int], vocab_size: int) -> int:
    bits = bytearray(-(-vocab_size // 8))
    for id in ids:
        if id < vocab_size:
            bits[id // 8] |= 1 << id % 8
    return int.from_bytes(bits, "little")


class TokenBans:
    """A call's `allowed_token_ids` and `bad_words`. It never changes, so all replies share it."""

    def __init__(self, request: Request, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self.field = "allowed_token_ids" if request.allowed_token_ids else "bad_words"
        # As in vLLM, a word is banned in its usual tokens, with and without a space before it.
        spellings = [
            ids
            for word in request.bad_words
            for text in (word.lstrip(" "), " " + word.lstrip(" "))
            if (ids := tokenizer.encode_continuation(text))
        ]
        self.num_bytes = vocab_size // 8 + _BYTES_PER_WORD_TOKEN * sum(map(len, spellings))
        allowed = request.allowed_token_ids
        self._allowed = mask_of(allowed, vocab_size) if allowed else (1 << vocab_size) - 1
        self._allowed &= ~mask_of((ids[0] for ids in spellings if len(ids) == 1), vocab_size)
        if not self._allowed:
            raise invalid("bad_words", "bans every token that is allowed; ban fewer")
        # By a word's last token but one: the tokens before its last, and its last.
        self._endings: dict[int, list[tuple[list[int], int]]] = {}
        for *before, last in spellings:
            if before:
                self._endings.setdefault(before[-1], []).append((before, last))

    def allowed(self, tokens: list[int], start: int, position: int) -> int:
        """The mask at `position`, for a reply that begins at `start`."""
        banned = [
            last
            for before, last in self._endings.get(tokens[position - 1], ())
            if tokens[max(start, position - len(before)) : position] == before
        ]
        return self._allowed & ~mask_of(banned, self._vocab_size) if banned else self._allowed


class ThinkingBudget(NamedTuple):
    """How many tokens a reply may reason for, and how reasoning begins and ends."""

    tokens: int
    opening: bytes  # empty if the prompt has opened the reasoning
    end: bytes  # what ends the reasoning when the model writes it
    closing_ids: list[int]  # what is forced, which may go on after `end`

    @classmethod
    def of(
        cls, tokens: int, marks: tuple[str, str], begun: bool, tokenizer: Tokenizer
    ) -> "ThinkingBudget":
        opening, closing = marks
        end = closing.strip().encode()
        # gpt-oss ends its reasoning with one special token, and may go on in several ways.
        if (first := tokenizer.encode_continuation(closing.strip())[0]) in tokenizer.special_ids:
            end = tokenizer.token_bytes(first)
        opened = b"" if begun else opening.strip().encode()
        return cls(tokens, opened, end, tokenizer.encode_continuation(closing))


class _Stage(enum.Enum):
    BEFORE = enum.auto()
    REASONING = enum.auto()
    CLOSING = enum.auto()  # The reasoning has ended, but more tokens are forced.
    AFTER = enum.auto()


class _Thinking:
    """Follows one reply's reasoning by its bytes, as a model may spell the marks in any tokens."""

    def __init__(self, budget: ThinkingBudget, tokenizer: Tokenizer) -> None:
        self._budget, self._tokenizer = budget, tokenizer
        self.stage = _Stage.BEFORE if budget.opening else _Stage.REASONING
        self._tail = b""  # the last bytes, which may be the start of a mark
        self._num_spent = 0
        self._num_closing = 0  # how many of `closing_ids` the reply now ends with

    def push(self, id: int) -> None:
        if self.stage is _Stage.AFTER:
            return
        budget, forced = self._budget, self.forced
        text = self._tail + self._tokenizer.token_bytes(id)
        if self.stage is _Stage.BEFORE:
            self._tail = text = text.lstrip()
            if not text.startswith(budget.opening):
                self.stage = _Stage.BEFORE if budget.opening.startswith(text) else _Stage.AFTER
                return
            self.stage, text = _Stage.REASONING, text.removeprefix(budget.opening)
            self._num_spent += bool(text.strip())
        else:
            self._num_spent += 1
        continues = id == budget.closing_ids[self._num_closing]
        self._num_closing = self._num_closing + 1 if continues else 0
        self._tail = text[-max(len(budget.end), 3) :]
        if self._num_closing == len(budget.closing_ids):
            self.stage = _Stage.AFTER
        elif self.stage is _Stage.CLOSING or budget.end in text:
            self.stage = _Stage.CLOSING if id == forced else _Stage.AFTER

    @property
    def forced(self) -> int | None:
        """The token that must come next, if the budget is spent."""
        if self.stage in (_Stage.BEFORE, _Stage.AFTER) or self._num_spent < self._budget.tokens:
            return None
        in_character = codecs.utf_8_decode(self._tail, "replace")[1] < len(self._tail)
        if in_character and not self._num_closing:
            return None  # The model may finish its character.
        return self._budget.closing_ids[self._num_closing]


class TokenFilter:
    """Narrows one reply's masks. Like a grammar's matcher, it reads only confirmed tokens, and
    positions must never decrease."""

    def __init__(
        self,
        bans: TokenBans | None,
        budget: ThinkingBudget | None,
        tokenizer: Tokenizer,
        start: int,
    ) -> None:
        self._bans, self._start, self._num_read = bans, start, start
        self._thinking = _Thinking(budget, tokenizer) if budget else None

    @property
    def is_finished(self) -> bool:
        """Whether it will leave all later masks as they are."""
        return not self._bans and (not self._thinking or self._thinking.stage is _Stage.AFTER)

    def read(self, tokens: list[int], position: int) -> None:
        """Catches up with the tokens before `position`."""
        if self._thinking:
            for id in tokens[self._num_read : position]:
                self._thinking.push(id)
            self._num_read = position

    def narrow(
        self, mask: int, tokens: list[int], position: int, stop_ids: Collection[int]
    ) -> int | RequestError:
        """`mask` has the tokens that the grammar allows, or all tokens."""
        if thinking := self._thinking:
            self.read(tokens, position)
            if (forced := thinking.forced) is not None and mask >> forced & 1:
                return 1 << forced
        if not self._bans:
            return mask
        # If nothing else is left, the reply may end, though `allowed_token_ids` has no EOS.
        return (
            mask & self._bans.allowed(tokens, self._start, position)
            or mask & mask_of(stop_ids, mask.bit_length())
            or invalid(self._bans.field, "leaves no token that the reply's grammar allows")
        )
