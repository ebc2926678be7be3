"""Keeps a long prefill from stalling the sequences that decode in the same steps."""

from math import inf

_MIN_TOKENS = 16  # fewer would hardly shorten a step, which reads all the weights anyway
_TILE_ROWS = 4  # the integer CPU kernels take this many tokens at a time
# By default a step is short enough not to be noticed. But a slow device works less well on so few
# tokens, so there it may grow to an efficient size, within a longer time.
_SHORT_SECONDS, _EFFICIENT_TOKENS, _LONG_SECONDS = 0.05, 64, 0.25


class PrefillBudget:
    """Limits a step's prefill tokens so that the step takes about `seconds`.

    0 is no limit, and None is the default rule. A token's cost grows with its context, so the
    estimate uses only the last step with a prefill.
    """

    def __init__(self, seconds: float | None = 0) -> None:
        self._seconds = seconds
        self._step_tokens = inf  # the size of a step that would take that long

    def observe(self, num_tokens: int, seconds: float) -> None:
        if self._seconds == 0 or seconds <= 0:
            return
        rate = num_tokens / seconds
        if self._seconds is None:
            tokens = max(rate * _SHORT_SECONDS, min(_EFFICIENT_TOKENS, rate * _LONG_SECONDS))
        else:
            tokens = rate * self._seconds
        self._step_tokens = tokens // _TILE_ROWS * _TILE_ROWS

    def tokens(self, num_decoding: int, max_tokens: int) -> int:
        """Prefill gets at least as many tokens as decode, or a full batch would starve it."""
        if not num_decoding:
            return max_tokens
        affordable = self._step_tokens - num_decoding
        return int(min(max_tokens, max(affordable, num_decoding, _MIN_TOKENS)))
