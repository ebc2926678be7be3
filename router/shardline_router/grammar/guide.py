"""Follows one reply through its grammar."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher

from shardline_router.errors import RequestError, invalid

# The one thread that touches guides: a lost replica's masks may still be under way when the next
# replica asks for its own.
THREAD = ThreadPoolExecutor(1, "masks")


def refusal(reason: str) -> RequestError:
    if reason.startswith("NoExtension"):
        reason = "no text can complete it"
    reason = reason.removesuffix("<non-verbose/>").strip()
    return invalid("constraint", f"cannot be enforced: {reason[:600]}")


class Guide:
    """Its state follows from the confirmed tokens alone, so preemption and recovery keep it."""

    def __init__(self, compiled: LLMatcher, start: int, earliest_end: int) -> None:
        self._compiled, self._at, self._earliest_end = compiled, start, earliest_end
        self._matcher: LLMatcher | None = None

    def mask(
        self, tokens: list[int], position: int, stop_ids: Collection[int], vocab_size: int
    ) -> bytes | RequestError:
        """A bit for each token that may be at `position`."""
        self._matcher = matcher = self._matcher or self._compiled.deep_copy()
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
