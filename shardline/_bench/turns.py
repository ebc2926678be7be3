"""The loop that every comparison of speeds uses."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Results(Generic[T]):
    """What each contestant's runs returned. A `metric` turns one run's result into a number."""

    runs: dict[str, list[T]]  # by contestant, in the order given; one result for each turn

    def values(self, contestant: str, metric: Callable[[T], float]) -> list[float]:
        return [metric(run) for run in self.runs[contestant]]

    def median(self, contestant: str, metric: Callable[[T], float]) -> float:
        return statistics.median(self.values(contestant, metric))

    def ratio(self, contestant: str, baseline: str, metric: Callable[[T], float]) -> float:
        """Returns the ratio of the two contestants' medians."""
        return self.median(contestant, metric) / self.median(baseline, metric)

    def paired_ratio(self, contestant: str, baseline: str, metric: Callable[[T], float]) -> float:
        """Returns the median of each turn's ratio, for inputs whose cost differs between turns."""
        pairs = zip(self.values(contestant, metric), self.values(baseline, metric), strict=True)
        return statistics.median(value / base for value, base in pairs)


def take_turns(contestants: Iterable[str], turns: int, run: Callable[[str, int], T]) -> Results[T]:
    """Calls `run(contestant, turn)` once for each contestant in each turn, counting turns from 0.

    Every other turn goes in reverse order, so that a machine that is slowly getting faster or
    slower favours no contestant.
    """
    runs: dict[str, list[T]] = {contestant: [] for contestant in contestants}
    for turn in range(turns):
        for contestant in reversed(runs) if turn % 2 else runs:
            runs[contestant].append(run(contestant, turn))
    return Results(runs)
