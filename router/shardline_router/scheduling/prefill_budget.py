"""Keeps a long prefill from stalling the sequences that decode in the same steps."""

from math import inf

_MIN_TOKENS = 16  # fewer would hardly shorten a step, which reads all the weights anyway
_TILE_ROWS = 4  # the integer CPU kernels take this many tokens at a time


class PrefillBudget:
    """Limits a step's prefill tokens so that the step takes about `seconds`; 0 is no limit.

    A token's cost grows with its context, so the estimate uses only the last step with a prefill.
    """

    def __init__(self, seconds: float = 0) -> None:
        self._seconds = seconds
        self._step_tokens = inf  # the size of a step that would take that long

    def observe(self, num_tokens: int, seconds: float) -> None:
        if self._seconds and seconds > 0:
            self._step_tokens = num_tokens * self._seconds / seconds // _TILE_ROWS * _TILE_ROWS

    def tokens(self, num_decoding: int, max_tokens: int) -> int:
        """Prefill gets at least as many tokens as decode, or a full batch would starve it."""
        if not num_decoding:
            return max_tokens
        affordable = self._step_tokens - num_decoding
        return int(min(max_tokens, max(affordable, num_decoding, _MIN_TOKENS)))
