"""What a replica measures while it serves: acceptance rates, and what steps and restores take."""

from dataclasses import dataclass
from math import inf

_TOKENS_REMEMBERED = 32
_STEPS_REMEMBERED = 64
# Steps of one size cannot tell the fixed cost from the cost per token. So the fit is pulled, with
# this weight, toward a token that costs this share of the fixed part.
_PRIOR_WEIGHT, _PRIOR_TOKEN_SHARE = 0.05, 0.15
_MIN_PREFILL_TOKENS, _PREFILL_TOKENS_REMEMBERED = 64, 8192
_PROBE_INTERVAL = 8  # of restores that seem too slow, one in this many is made to measure again
_MIN_PATIENCE_SECONDS, _MAX_PATIENCE_SECONDS = 2, 30


@dataclass(slots=True)
class AcceptanceRate:
    """A moving average of how often a draft token is accepted, given that those before it were."""

    value: float
    weight: int = 4  # how many draft tokens the value stands for

    def observe(self, accepted: bool) -> None:
        self.weight += self.weight < _TOKENS_REMEMBERED
        self.value += (accepted - self.value) / self.weight


class StepCost:
    """Predicts a step's seconds as `fixed + per_token * num_tokens`.

    The line is a least-squares fit of the relative error, in which older steps count less.
    """

    def __init__(self) -> None:
        self.fixed = self.per_token = 0.0
        self._sums = [0.0] * 5

    def __call__(self, num_tokens: float) -> float:
        return self.fixed + self.per_token * num_tokens

    def observe(self, num_tokens: float, seconds: float) -> None:
        if expected := self(num_tokens):  # clamped, so that one stall cannot move the line far
            seconds = min(max(seconds, expected / 2), expected * 2)
        # A perfect line has fixed * x + per_token * y == 1.
        x = 1 / max(seconds, 1e-6)
        y, decay = num_tokens * x, 1 - 1 / _STEPS_REMEMBERED
        latest = x * x, x * y, y * y, x, y
        self._sums = [decay * old + new for old, new in zip(self._sums, latest, strict=True)]
        xx, xy, yy, x, y = self._sums
        prior = _PRIOR_WEIGHT * xx  # penalizes (per_token - _PRIOR_TOKEN_SHARE * fixed) squared
        a, b, c = xx + prior * _PRIOR_TOKEN_SHARE**2, xy - prior * _PRIOR_TOKEN_SHARE, yy + prior
        determinant = a * c - b * b
        self.fixed, self.per_token = (c * x - b * y) / determinant, (a * y - b * x) / determinant
        if self.per_token < 0:
            self.fixed, self.per_token = x / xx, 0.0
        elif self.fixed < 0:
            self.fixed, self.per_token = 0.0, y / yy


class RestoreCost:
    """Compares restoring tokens with computing them. Until prefills are timed, restoring wins."""

    def __init__(self) -> None:
        self.is_disk_stuck = False  # whether the last restore from disk ran out of time
        self._tokens = self._seconds = 0.0
        self._num_too_slow = 0

    def observe_prefill(self, num_tokens: int, seconds: float) -> None:
        decay = max(0, 1 - num_tokens / _PREFILL_TOKENS_REMEMBERED)
        self._tokens = decay * self._tokens + num_tokens
        self._seconds = decay * self._seconds + seconds

    def should_restore(self, num_tokens: int, seconds: float, reads_disk: bool) -> bool:
        if seconds < self._compute_seconds(num_tokens) and not (reads_disk and self.is_disk_stuck):
            return True
        self._num_too_slow += 1
        return self._num_too_slow % _PROBE_INTERVAL == 0

    def patience(self, num_tokens: int, seconds: float) -> float:
        """How long to wait for a restore that should end in `seconds`."""
        extra = min(4 * seconds, 2 * self._compute_seconds(num_tokens))
        return min(_MIN_PATIENCE_SECONDS + extra, _MAX_PATIENCE_SECONDS)

    def _compute_seconds(self, num_tokens: int) -> float:
        if self._tokens < _MIN_PREFILL_TOKENS:
            return inf
        return num_tokens * self._seconds / self._tokens
