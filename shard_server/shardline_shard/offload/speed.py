"""How fast a tier restores, by which the router chooses between restoring and computing."""

import time

_ESTIMATE_BYTES = 16 << 20  # the estimate counts as much as a restore of this size
_HALF_LIFE_SECONDS = 30.0


class Speed:
    """Old restores fade. Otherwise one slow one would keep the router from ever trying again."""

    def __init__(self, estimate: float) -> None:
        self._estimate = estimate
        self._totals = 0.0, 0.0, time.monotonic()  # bytes, seconds, and when they were summed

    @property
    def bytes_per_second(self) -> float:
        size, seconds = self._recent()
        return (size + _ESTIMATE_BYTES) / (seconds + _ESTIMATE_BYTES / self._estimate)

    def add(self, size: int, seconds: float) -> None:
        earlier_size, earlier_seconds = self._recent()
        self._totals = earlier_size + size, earlier_seconds + seconds, time.monotonic()

    def _recent(self) -> tuple[float, float]:
        size, seconds, then = self._totals
        weight = 0.5 ** ((time.monotonic() - then) / _HALF_LIFE_SECONDS)
        return size * weight, seconds * weight
