"""Keeps a prompt from stalling the streams that share its steps."""

from math import inf

_LEAST_TOKENS = 16  # fewer would hardly shorten a step, which reads all the weights anyway
_TILE_ROWS = 4


class PrefillBudget:
    """A row's cost grows with its context, so only the last step with a prompt counts."""

    def __init__(self, seconds: float = 0) -> None:
        self._seconds = seconds  # 0 is no limit
        self._rows = inf

    def learn(self, rows: int, seconds: float) -> None:
        if self._seconds and seconds > 0:
            self._rows = rows * self._seconds / seconds // _TILE_ROWS * _TILE_ROWS

    def prompt_tokens(self, streams: int, most: int) -> int:
        """Never fewer than the streams' tokens, or a full batch would starve the prompts."""
        if not streams:
            return most
        return int(min(most, max(self._rows - streams, streams, _LEAST_TOKENS)))
