"""The metrics of each named API key. A call adds to them as it ends, so a token costs nothing."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import prometheus_client as prometheus
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from shardline_router.telemetry.histogram import Histogram

_TOKENS = {
    "prompt_tokens": "Of the key's requests that started.",
    "cached_tokens": "Of those, found in its prefix cache.",
    "generated_tokens": "Tokens generated for it, even in calls that did not finish.",
}
_FIRST_TOKEN = ("shardline_key_time_to_first_token_seconds", "From a call to its first token.")
_FIRST_TOKEN_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_REST_PER_RENDER = 9  # A flood of scrapes gets at most a tenth of the router's time.


class KeyUsage:
    """What the calls with one key's name have used."""

    def __init__(self, name: str) -> None:
        self.open_calls = 0
        self.outcomes = Counter({"ok": 0, "overloaded": 0})  # rate() misses a series' first value.
        self.tokens: Counter[str] = Counter()
        self.first_token = Histogram(*_FIRST_TOKEN, _FIRST_TOKEN_BUCKETS, "key")
        self._first_token_series = self.first_token.labels(name)

    def add(self, outcome: str, tokens: Mapping[str, int], first_token: float | None) -> None:
        self.outcomes[outcome] += 1
        self.tokens.update(tokens)
        if first_token is not None:
            self._first_token_series.observe(first_token)


class Usage:
    """Has series only for the names in --api-keys-file, so no caller can add one."""

    def __init__(self) -> None:
        self.by_name: dict[str, KeyUsage] = {}
        self._next_render: asyncio.Task[bytes] | None = None
        self._rested_at = 0.0

    def set_names(self, names: Iterable[str]) -> None:
        self.by_name = {name: self.by_name.get(name) or KeyUsage(name) for name in sorted(names)}

    async def scrape(self) -> bytes:
        """A thousand keys are too slow to render in the event loop. Scrapes share renders."""
        if not self.by_name:
            return b""
        if self._next_render is None:
            self._next_render = asyncio.create_task(self._render())
        return await asyncio.shield(self._next_render)

    async def _render(self) -> bytes:
        loop = asyncio.get_running_loop()
        try:
            await asyncio.sleep(self._rested_at - loop.time())
            text, seconds = await asyncio.to_thread(self._timed_text)
            self._rested_at = loop.time() + _REST_PER_RENDER * seconds
            return text
        finally:
            self._next_render = None

    def _timed_text(self) -> tuple[bytes, float]:
        """It counts processor time, or a pause of the process would earn a long rest."""
        start = time.thread_time()
        return prometheus.generate_latest(self), time.thread_time() - start

    def collect(self) -> Iterator[Metric]:
        calls = CounterMetricFamily(
            "shardline_key_requests", "Calls that asked a model.", labels=("key", "outcome")
        )
        open_calls = GaugeMetricFamily(
            "shardline_key_open_requests", "Those that have not ended.", labels=("key",)
        )
        tokens = {
            kind: CounterMetricFamily(f"shardline_key_{kind}", help_text, labels=("key",))
            for kind, help_text in _TOKENS.items()
        }
        first_token = HistogramMetricFamily(*_FIRST_TOKEN)
        for name, usage in self.by_name.items():
            # First, so that a call that ends meanwhile is not missing from all the series.
            open_calls.add_metric((name,), usage.open_calls)
            for outcome, count in usage.outcomes.copy().items():  # The event loop may add one.
                calls.add_metric((name, outcome), count)
            for kind, family in tokens.items():
                family.add_metric((name,), usage.tokens[kind])
            first_token.samples += next(usage.first_token.collect()).samples
        yield from (calls, open_calls, *tokens.values(), first_token)
