"""Tracks a reply's position in its grammar, and computes the mask of allowed next tokens."""

import threading
import time
from collections.abc import Collection

from llguidance import LLMatcher

from shardline_router.core.errors import RequestError, invalid
from shardline_router.core.limits import CREDIT_SECONDS_PER_MASK, MAX_MASK_CREDIT_SECONDS
from shardline_router.grammar.token_filter import TokenFilter, mask_of
from shardline_router.runtime.memory import bytes_touched_by_thread


def refusal(reason: str) -> RequestError:
    """Words a reason, which may be llguidance's, as an error about the request's constraint."""
    if reason.startswith("NoExtension"):
        reason = "no text can complete it"
    reason = reason.removesuffix("<non-verbose/>").strip()
    return invalid("constraint", f"cannot be enforced: {reason[:600]}")


class Grammar:
    """A compiled grammar, and what its masks have cost. It belongs to one call.

    Copies of an llguidance matcher share one lexer, with its lock and its limit on states. If
    calls shared a grammar, one could block the others, or exhaust the states for all.
    """

    def __init__(self, matcher: LLMatcher | None) -> None:
        """Without a matcher it allows any token, for a reply that has only a `TokenFilter`."""
        self.matcher = matcher
        self.lock = threading.Lock()  # Hold it while computing a mask.
        self.mean_mask_seconds = 0.0  # a moving average of the CPU time for one mask
        self.credit_seconds = MAX_MASK_CREDIT_SECONDS  # The call fails when this is negative.
        self.bytes_used = 0  # The lexer and the parser grow as they compute masks.
        self.bytes_charged = 0  # the part of `bytes_used` that the call's allowance has counted

    def record(self, seconds: float, new_bytes: int) -> None:
        self.mean_mask_seconds += (seconds - self.mean_mask_seconds) / 8
        credit = self.credit_seconds + CREDIT_SECONDS_PER_MASK - seconds
        self.credit_seconds = min(credit, MAX_MASK_CREDIT_SECONDS)
        self.bytes_used += new_bytes


class GrammarMatcher:
    """One reply's state in a grammar. A position counts tokens from the start of the prompt.

    It reads only tokens that a step's result has confirmed, so preemption and recovery do not
    affect it. Positions must never decrease, and only the latest mask is kept.
    """

    def __init__(
        self, grammar: Grammar, start: int, earliest_end: int, filter: TokenFilter | None = None
    ) -> None:
        """The grammar applies from position `start`. `earliest_end` enforces `min_tokens`."""
        self.grammar, self._num_consumed, self._earliest_end = grammar, start, earliest_end
        self._filter = filter
        self._matcher: LLMatcher | None = None
        self._last_mask: tuple[int, bytes | RequestError] = -1, b""

    def ready(self, position: int) -> bytes | RequestError | None:
        """Returns the bitmask of tokens allowed at `position`, or the error that computing it hit.

        Returns None if it has not been computed yet.
        """
        mask_position, mask = self._last_mask
        return mask if mask_position == position else None

    def compute(
        self, tokens: list[int], position: int, stop_ids: Collection[int], vocab_size: int
    ) -> None:
        """Computes the mask for `ready` to return. The caller holds the grammar's lock."""
        if position <= self._last_mask[0]:
            return
        if self.grammar.credit_seconds < 0:
            reason = f"its masks take more than {1000 * CREDIT_SECONDS_PER_MASK:g} ms each"
            self._last_mask = position, refusal(reason)
            return
        seconds, touched = time.thread_time(), bytes_touched_by_thread()
        mask = self._mask(tokens, position, stop_ids, vocab_size)
        self.grammar.record(time.thread_time() - seconds, bytes_touched_by_thread() - touched)
        self._last_mask = position, mask

    def replay(self, tokens: list[int], without_last: bool) -> str | None:
        """Reads tokens that were sampled elsewhere. Returns what is wrong with them, if anything.

        It computes no masks, and is for a grammar that no running reply uses yet.
        """
        position = len(tokens) - without_last
        if self._filter:
            self._filter.read(tokens, position)
        if not self.grammar.matcher:
            return None
        self._matcher = matcher = self._matcher or self.grammar.matcher.deep_copy()
        for id in tokens[self._num_consumed : position]:
            seconds, touched = time.thread_time(), bytes_touched_by_thread()
            if not matcher.consume_token(id):
                return f"have the token {id} where the reply's grammar does not allow it"
            self.grammar.record(time.thread_time() - seconds, bytes_touched_by_thread() - touched)
            if self.grammar.credit_seconds < 0:
                return f"take the grammar more than {1000 * CREDIT_SECONDS_PER_MASK:g} ms each"
        self._num_consumed = position
        return None

    def is_needed_after(self, position: int) -> bool:
        """False once all later masks would allow every token."""
        narrows = self.grammar.matcher or (self._filter and not self._filter.is_finished)
        return bool(narrows) or position < self._earliest_end

    def fail(self, position: int, error: RequestError) -> None:
        self._last_mask = position, error

    def _mask(
        self, tokens: list[int], position: int, stop_ids: Collection[int], vocab_size: int
    ) -> bytes | RequestError:
        size = -(-vocab_size // 32) * 4
        if self.grammar.matcher:
            self._matcher = matcher = self._matcher or self.grammar.matcher.deep_copy()
            if position > self._num_consumed:
                matcher.consume_tokens(tokens[self._num_consumed : position])
                self._num_consumed = position
            bits = matcher.compute_bitmask()[:size]
            if matcher.is_error():
                return refusal(matcher.get_error())
            if not self._filter and position >= self._earliest_end:
                return bits
            mask = int.from_bytes(bits, "little")
        else:
            mask = (1 << vocab_size) - 1
        if self._filter:
            narrowed = self._filter.narrow(mask, tokens, position, stop_ids)
            if isinstance(narrowed, RequestError):
                return narrowed
            mask = narrowed
        if position < self._earliest_end:
            # If only stop tokens are allowed, the reply ends before `min_tokens`.
            mask = mask & ~mask_of(stop_ids, vocab_size) or mask
        return mask.to_bytes(size, "little")
