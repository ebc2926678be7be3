"""What speculation learns while it serves: how often a guess is right, and what a step costs."""

from dataclasses import dataclass

_GUESSES_REMEMBERED = 32
_STEPS_REMEMBERED = 64
# Until steps of other sizes say otherwise, a row costs this share of an empty step.
_USUAL_ROW, _USUAL_WEIGHT = 0.15, 0.05


@dataclass(slots=True)
class AcceptanceRate:
    chance: float
    weight: int = 4  # how many guesses that stands for

    def learn(self, right: bool) -> None:
        self.weight += self.weight < _GUESSES_REMEMBERED
        self.chance += (right - self.chance) / self.weight


class Cost:
    """Seconds as `base + row * rows`, fitted to the latest steps by least relative error."""

    def __init__(self) -> None:
        self.base = self.row = 0.0
        self._sums = [0.0] * 5

    def __call__(self, rows: float) -> float:
        return self.base + self.row * rows

    def learn(self, rows: float, seconds: float) -> None:
        if expected := self(rows):  # so that one stall cannot move the line far
            seconds = min(max(seconds, expected / 2), expected * 2)
        x = 1 / max(seconds, 1e-6)
        y, kept = rows * x, 1 - 1 / _STEPS_REMEMBERED
        news = x * x, x * y, y * y, x, y
        self._sums = [kept * old + new for old, new in zip(self._sums, news, strict=True)]
        xx, xy, yy, x, y = self._sums
        pull = _USUAL_WEIGHT * xx  # on (row - _USUAL_ROW * base) squared
        a, b, c = xx + pull * _USUAL_ROW**2, xy - pull * _USUAL_ROW, yy + pull
        self.base, self.row = (c * x - b * y) / (a * c - b * b), (a * y - b * x) / (a * c - b * b)
        if self.row < 0:
            self.base, self.row = x / xx, 0.0
        elif self.base < 0:
            self.base, self.row = 0.0, y / yy
