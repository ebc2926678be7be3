"""What speculation measures while it serves: acceptance rates, and the time that a step takes."""

from dataclasses import dataclass

_TOKENS_REMEMBERED = 32
_STEPS_REMEMBERED = 64
# Steps of one size cannot tell the fixed cost from the cost per token. So the fit is pulled, with
# this weight, toward a token that costs this share of the fixed part.
_PRIOR_WEIGHT, _PRIOR_TOKEN_SHARE = 0.05, 0.15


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
