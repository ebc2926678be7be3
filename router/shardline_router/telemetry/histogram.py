"""A histogram that is cheap enough to update for every token.

prometheus_client's walks its buckets and takes two locks. This one needs no lock, as only the
event loop uses it.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString


class Histogram:
    def __init__(self, name: str, help_text: str, buckets: Sequence[float], *labels: str) -> None:
        self._name, self._help_text, self._labels = name, help_text, labels
        self._bounds = [float(bound) for bound in buckets]
        self._counts, self._sum = [0] * (len(buckets) + 1), 0.0
        self._series: dict[tuple[str, ...], Histogram] = {} if labels else {(): self}

    def labels(self, *values: str) -> "Histogram":
        if values not in self._series:
            self._series[values] = Histogram(self._name, self._help_text, self._bounds)
        return self._series[values]

    def observe(self, amount: float) -> None:
        self._counts[bisect_left(self._bounds, amount)] += 1
        self._sum += amount

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._help_text, labels=self._labels)
        names = [*map(floatToGoString, self._bounds), "+Inf"]
        for values, series in self._series.items():
            buckets = list(zip(names, accumulate(series._counts), strict=True))
            family.add_metric(values, buckets, series._sum)
        yield family
