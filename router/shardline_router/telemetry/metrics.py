"""Prometheus metrics: TGI's under its names and buckets, and more under `shardline_`."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from shardline_router.scheduling.sizing import Limits
from shardline_router.telemetry.histogram import Histogram

_SECONDS = [0.0001 * 1.5**power for power in range(1, 36)]
_LONG_SECONDS = [0.001 * 1.5**power for power in range(33)]
_METHODS = ("prefill", "decode")

# These are read at each scrape. Each has a name, a key in `Engine.load`, and a help text.
_GAUGES = [
    ("tgi_queue_size", "waiting_requests", "Requests that wait."),
    ("tgi_batch_current_size", "running_requests", "Requests that run."),
    ("tgi_batch_current_max_tokens", "promised_tokens", "The most that those may grow to."),
    ("tgi_batch_max_total_tokens", "kv_tokens", "Tokens that the KV caches hold."),
    ("shardline_kv_tokens_in_use", "kv_tokens_in_use", "Of those, held by running requests."),
    ("shardline_kv_usage_ratio", "kv_usage", "The same, as a share."),
    ("shardline_ready_replicas", "ready_replicas", "Replicas that serve."),
    ("shardline_peer_routers", "peer_routers", "Other routers that share these shards."),
]
_TOTALS = [
    ("shardline_preemptions", "preemptions", "Times that a running request was paused."),
    ("shardline_recoveries", "recoveries", "Times that a replica was lost."),
    ("shardline_handovers", "handovers", "Times that a replica was given to another router."),
    ("shardline_adapter_swaps", "adapter_swaps", "Times that an adapter was copied to a device."),
    ("shardline_host_restored_tokens", "host_restored_tokens", "Tokens restored from host memory."),
    ("shardline_disk_restored_tokens", "disk_restored_tokens", "Tokens restored from disk."),
    ("shardline_saved_blocks", "saved_blocks", "Cache blocks offered to the offload tiers."),
    ("shardline_failed_restores", "failed_restores", "Restores that were incomplete or too slow."),
]


Load: TypeAlias = Callable[[], Mapping[str, float]]


class Metrics:
    """Those of one model name. They go on counting when the model is swapped for another."""

    def __init__(self) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = prometheus.CollectorRegistry()
        counter, histogram = self._counter, self._histogram

        self.requests = counter("tgi_request_count", "Calls that ask a model for an answer.")
        self.successes = counter("tgi_request_success", "Those that were answered.")
        self.failures = counter("tgi_request_failure", "Those that were not.", "err")
        self.durations = {
            part: histogram(f"tgi_request_{part}duration", f"Seconds {help_text}.", _SECONDS)
            for part, help_text in {
                "": "from a call to its end",
                "validation_": "to check and tokenize",
                "queue_": "before the first step",
                "inference_": "from the first step to the last token",
                "mean_time_per_token_": "of inference for each token",
            }.items()
        }
        self.skipped = histogram("tgi_request_skipped_tokens", "Drafts accepted.", range(64))

        self.steps = counter("tgi_batch_inference_count", "Steps sent.", "method")
        self.finished_steps = counter("tgi_batch_inference_success", "Steps finished.", "method")
        self.lost_steps = counter("tgi_batch_inference_failure", "Steps lost.", "method")
        self.joins = counter("tgi_batch_concat", "Times that requests joined others.", "reason")
        self.step_durations = {
            part: histogram(
                f"tgi_batch_{part}_duration", f"Seconds {help_text}.", _SECONDS, "method"
            )
            for part, help_text in {
                "inference": "from the last step's end, or this one's start, to its result",
                "forward": "that a step took in the shard",
                "decode": "to turn its tokens into text",
                "filter": "to schedule it",
                "concat": "to encode it, where requests joined",
            }.items()
        }
        for method in _METHODS:
            for metric in (self.steps, self.finished_steps, self.lost_steps):
                metric.labels(method)
        self.admitted = histogram(
            "tgi_batch_next_size", "Requests started at once.", range(1, 1025)
        )

        self.first_token = histogram(
            "shardline_time_to_first_token_seconds",
            "From a call to its first token.",
            _LONG_SECONDS,
        )
        self.between_tokens = histogram(
            "shardline_time_between_tokens_seconds", "From one token to the next.", _LONG_SECONDS
        )
        self.prompt_tokens = counter("shardline_prompt_tokens", "Of requests that started.")
        self.prefix_hits = counter("shardline_prefix_hit_tokens", "Of those, found in the cache.")
        self.generated_tokens = counter("shardline_generated_tokens", "Tokens generated.")
        self.drafted_tokens = counter(
            "shardline_drafted_tokens", "Draft tokens that were verified."
        )
        self.accepted_tokens = counter("shardline_accepted_tokens", "Of those, part of a reply.")
        self.encoded_tiles = counter(
            "shardline_encoded_tiles", "Image tiles that vision towers encoded."
        )
        self.lengths: dict[str, Histogram] = {}
        self._longest: dict[str, int] = {}  # the last bucket of each of `lengths`
        self.loads: list[Load] = []  # of the engine, and of any that finish after a swap
        self._past_totals: Counter[str] = Counter()  # of the engines that have ended

    def settle(self, limits: Limits) -> None:
        """Adds the histograms whose buckets depend on the model's context."""
        for name, max_tokens, help_text in (
            ("input_length", limits.max_input_tokens, "Tokens in a prompt."),
            ("generated_tokens", limits.max_total_tokens, "Tokens in a reply."),
            ("max_new_tokens", limits.max_total_tokens, "Tokens that a reply might have had."),
        ):
            if self._longest.get(name) != max_tokens:
                buckets = [max_tokens * step / 100 for step in range(1, 101)]
                self.lengths[name] = Histogram(f"tgi_request_{name}", help_text, buckets)
                self._longest[name] = max_tokens

    def forget(self, load: Load) -> None:
        """Removes one of `loads`, but keeps its totals, as a counter must never fall."""
        self.loads.remove(load)
        last = load()
        self._past_totals.update({key: last.get(key, 0) for _, key, _ in _TOTALS})

    def collect(self) -> Iterator[Metric]:
        yield from self._registry.collect()
        for histogram in self.lengths.values():
            yield from histogram.collect()
        loads, sums = [load() for load in self.loads], self._past_totals.copy()
        for load in loads:
            sums.update(load)
        figures = {**sums, "kv_usage": max((load["kv_usage"] for load in loads), default=0)}
        for kind, rows in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _TOTALS)):
            yield from (kind(name, text, figures.get(key, 0)) for name, key, text in rows)

    def _counter(self, name: str, help_text: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(name, help_text, labels, registry=self._registry)

    def _histogram(
        self, name: str, help_text: str, buckets: Sequence[float], *labels: str
    ) -> Histogram:
        histogram = Histogram(name, help_text, buckets, *labels)
        self._registry.register(histogram)
        return histogram
