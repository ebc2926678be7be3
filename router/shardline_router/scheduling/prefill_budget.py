"""Keeps a long prefill from stalling the sequences that decode in the same steps."""

from math import inf

MIN_TOKENS = 16  # fewer would hardly shorten a step, which reads all the weights anyway
_TILE_ROWS = 4  # the integer CPU kernels take this many tokens at a time
# By default a step is short enough not to be noticed. But a slow device works less well on so few
# tokens, so there it may grow to an efficient size, within a longer time.
_SHORT_SECONDS, _EFFICIENT_TOKENS, _LONG_SECONDS = 0.05, 64, 0.25
_TOWER_SECONDS_ALONE = 1.0  # Even if nothing decodes, a new request waits for the steps in flight.


class PrefillBudget:
    """Limits a step's prefill tokens so that the step takes about `seconds`.

    0 is no limit, and None is the default rule. A token's cost grows with its context, so the
    estimate uses only the last step with a prefill. A vision tower costs many times what the
    decoder does for a token, so the images' tiles that a step encodes have a budget of their own.
    """

    def __init__(self, seconds: float | None = 0) -> None:
        self._seconds = seconds
        self._step_tokens = inf  # the size of a step that would take that long
        self._tile_tokens_per_second = 0.0  # in the last step that encoded tiles

    def observe(self, num_tokens: int, seconds: float, num_new_tile_tokens: int = 0) -> None:
        if self._seconds == 0 or seconds <= 0:
            return
        if num_new_tile_tokens:
            self._tile_tokens_per_second = num_new_tile_tokens / seconds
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
        return int(min(max_tokens, max(affordable, num_decoding, MIN_TOKENS)))

    def short_step_tokens(self) -> float:
        """The size of a whole step that takes about that long. It is infinite with no limit."""
        if self._seconds != 0 and self._step_tokens == inf:  # nothing has been measured yet
            return _EFFICIENT_TOKENS
        return max(self._step_tokens, MIN_TOKENS)

    def tile_tokens(self, num_decoding: int) -> float:
        """How many tokens of new tiles a step can afford. It may always encode one tile."""
        if self._seconds == 0:
            return inf
        seconds = self._seconds or _SHORT_SECONDS
        if not num_decoding:
            seconds = max(seconds, _TOWER_SECONDS_ALONE)
        return self._tile_tokens_per_second * seconds
