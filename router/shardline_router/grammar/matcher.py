"""Follows one reply through its grammar."""

import threading
import time
from collections.abc import Collection

from llguidance import LLMatcher

from shardline_router.core.errors import RequestError, invalid
from shardline_router.core.limits import MASK_SECONDS_EARNED, MASK_SECONDS_SAVED
from shardline_router.runtime.memory import bytes_touched_by_thread


def refusal(reason: str) -> RequestError:
    if reason.startswith("NoExtension"):
        reason = "no text can complete it"
    reason = reason.removesuffix("<non-verbose/>").strip()
    return invalid("constraint", f"cannot be enforced: {reason[:600]}")


class Grammar:
    """A compiled grammar, and what its masks have cost. It belongs to one call.

    Copies of an llguidance matcher share one lexer, with its lock and its limit on states. If
    calls shared a grammar, one could block the others, or use up the states for good.
    """

    def __init__(self, matcher: LLMatcher) -> None:
        self.matcher = matcher
        self.lock = threading.Lock()  # hold it to compute a mask
        self.mean_mask_seconds = 0.0  # of CPU time, over the last few masks
        self.seconds_left = MASK_SECONDS_SAVED
        self.bytes_used = 0  # by masks; the lexer and the parser grow as they go
        self.bytes_charged = 0  # of those, to the call's allowance

    def record(self, seconds: float, new_bytes: int) -> None:
        self.mean_mask_seconds += (seconds - self.mean_mask_seconds) / 8
        left = self.seconds_left + MASK_SECONDS_EARNED - seconds
        self.seconds_left = min(left, MASK_SECONDS_SAVED)
        self.bytes_used += new_bytes


class GrammarMatcher:
    """Its state follows from the confirmed tokens alone, so preemption and recovery keep it."""

    def __init__(self, grammar: Grammar, start: int, earliest_end: int) -> None:
        self.grammar, self._at, self._earliest_end = grammar, start, earliest_end
        self._matcher: LLMatcher | None = None
        self._last_mask: tuple[int, bytes | RequestError] = -1, b""

    def ready(self, position: int) -> bytes | RequestError | None:
        """A bit for each token that may be at `position`, if that has been computed."""
        at, mask = self._last_mask
        return mask if at == position else None

    def compute(
        self, tokens: list[int], position: int, stop_ids: Collection[int], vocab_size: int
    ) -> None:
        """Makes the mask for `position` ready. The caller holds the grammar's lock."""
        if position <= self._last_mask[0]:
            return
        if self.grammar.seconds_left < 0:
            reason = f"its masks take more than {1000 * MASK_SECONDS_EARNED:g} ms each"
            self._last_mask = position, refusal(reason)
            return
        seconds, touched = time.thread_time(), bytes_touched_by_thread()
        mask = self._mask(tokens, position, stop_ids, vocab_size)
        self.grammar.record(time.thread_time() - seconds, bytes_touched_by_thread() - touched)
        self._last_mask = position, mask

    def fail(self, position: int, error: RequestError) -> None:
        self._last_mask = position, error

    def _mask(
        self, tokens: list[int], position: int, stop_ids: Collection[int], vocab_size: int
    ) -> bytes | RequestError:
        self._matcher = matcher = self._matcher or self.grammar.matcher.deep_copy()
        if position > self._at:
            matcher.consume_tokens(tokens[self._at : position])
            self._at = position
        bits = matcher.compute_bitmask()[: -(-vocab_size // 32) * 4]
        if matcher.is_error():
            return refusal(matcher.get_error())
        if position < self._earliest_end:
            early = bytearray(bits)
            for id in stop_ids:
                if id < vocab_size:
                    early[id // 8] &= ~(1 << id % 8)
            if early.count(0) < len(early):  # a grammar that is complete ends all the same
                return bytes(early)
        return bits
