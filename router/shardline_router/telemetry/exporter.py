"""Renders /metrics: the figures of the whole router, and those of each model."""

import asyncio
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from shardline_router.telemetry.metrics import Metrics

_TGI_COUNTER = re.compile(rb"^((?:# \w+ )?tgi_\w+)_total\b", re.MULTILINE)
_SECONDS_BETWEEN_RENDERS = 0.1
# An endpoint picker scrapes without a pause, and would take a tenth of the event loop. So beyond a
# burst, only its gauges are new in each render, and all other series once a second.
_FULL_RENDERS_PER_SECOND, _FULL_RENDERS_IN_A_BURST = 1, 100


@dataclass
class _Collector:
    families: Callable[[], Iterable[Metric]]

    def collect(self) -> Iterable[Metric]:
        return self.families()


class Exporter:
    """The series of a router that has only ever had one model have no `model` label."""

    def __init__(self) -> None:
        self.models: dict[str, Metrics] = {}
        self.labelled = False
        self.unrouted = Metrics()  # With labels, this counts the calls that reach no model.
        self.dropped_log_lines: Callable[[], int] = lambda: 0
        self.memory_usage: Callable[[], float] = lambda: 0
        self.picker_gauges: Callable[[], Iterable[Metric]] = tuple
        self._process = prometheus.ProcessCollector(registry=None)
        self._next_render: asyncio.Task[bytes] | None = None
        self._last_render = 0.0
        self._full_renders_left: float = _FULL_RENDERS_IN_A_BURST
        self._full_text = b""

    async def scrape(self) -> bytes:
        """Rendering takes milliseconds of the event loop, so a flood of scrapes shares renders."""
        if self._next_render is None:
            self._next_render = asyncio.create_task(self._render())
        return await asyncio.shield(self._next_render)

    async def _render(self) -> bytes:
        loop = asyncio.get_running_loop()
        await asyncio.sleep(self._last_render + _SECONDS_BETWEEN_RENDERS - loop.time())
        earned = (loop.time() - self._last_render) * _FULL_RENDERS_PER_SECOND
        self._full_renders_left = min(self._full_renders_left + earned, _FULL_RENDERS_IN_A_BURST)
        self._next_render, self._last_render = None, loop.time()
        if self._full_renders_left >= 1:
            self._full_renders_left -= 1
            # TGI's counters have no _total suffix, which prometheus_client always adds.
            self._full_text = _TGI_COUNTER.sub(rb"\1", prometheus.generate_latest(self))
        return self._full_text + prometheus.generate_latest(_Collector(self.picker_gauges))

    def collect(self) -> Iterator[Metric]:
        yield from self._process.collect()
        yield GaugeMetricFamily(
            "shardline_request_memory_usage_ratio", "Of --request-memory.", self.memory_usage()
        )
        yield CounterMetricFamily(
            "shardline_dropped_log_lines",
            "The router's log lines that could not be written in time.",
            self.dropped_log_lines(),
        )
        families = [(name, f) for name, metrics in self.models.items() for f in metrics.collect()]
        if self.labelled:
            counters = (self.unrouted.requests, self.unrouted.failures)
            families += [("", family) for counter in counters for family in counter.collect()]
        merged: dict[str, Metric] = {}
        for name, family in families:
            if self.labelled:
                family.samples = [
                    sample._replace(labels=sample.labels | {"model": name})
                    for sample in family.samples
                ]
            if (first := merged.setdefault(family.name, family)) is not family:
                first.samples += family.samples
        yield from merged.values()
