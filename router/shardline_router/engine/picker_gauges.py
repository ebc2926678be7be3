"""The gauges by which Kubernetes' endpoint picker chooses a router, under vLLM's names.

The picker reads only one series of each gauge, so they describe the whole router, whatever the
number of its models. It reports an error for a missing gauge, so all exist from the start.
"""

import time
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client.core import GaugeMetricFamily, Metric

from shardline_router.core.limits import MAX_DEVICE_ADAPTERS
from shardline_router.engine.engine import Engine
from shardline_router.replicas.replica import Replica
from shardline_router.scheduling.scheduler import Scheduler


def picker_gauges(engines: Sequence[Engine]) -> Iterator[Metric]:
    loads = [engine.load() for engine in engines]
    names = {engine.model_id for engine in engines}
    labels = {"engine": "0", "model_name": names.pop() if len(names) == 1 else ""}
    for state in ("waiting", "running"):
        total = sum(load[f"{state}_requests"] for load in loads)
        yield _gauge(f"num_requests_{state}", f"Requests that are {state}.", total, labels)
    usage = max((load["kv_usage"] for load in loads), default=0)
    yield _gauge("kv_cache_usage_perc", "The KV cache in use; 1 is all of it.", usage, labels)
    yield _gauge("cache_config_info", "The KV cache's size.", 1, _cache_labels(engines))
    # Of vLLM's many series, the picker takes the one with the latest time as its value.
    yield _gauge("lora_requests_info", "The adapters in use.", time.time(), _lora_labels(engines))


def _cache_labels(engines: Sequence[Engine]) -> dict[str, str]:
    """The picker multiplies the two, so a block here stands for its tokens in every cache group."""
    limits = [replica.limits for engine in engines for replica in engine.pool.replicas]
    caches = [each for each in limits if each.blocks]
    if not caches:  # The picker takes an empty label as unknown.
        return {"engine": "0", "block_size": "", "num_gpu_blocks": ""}
    block_size = caches[0].cache_config.block_size
    blocks = sum(cache.kv_cache_tokens for cache in caches) // block_size
    return {"engine": "0", "block_size": str(block_size), "num_gpu_blocks": str(blocks)}


def _lora_labels(engines: Sequence[Engine]) -> dict[str, str]:
    running: set[str] = set()
    waiting: set[str] = set()
    max_adapters = 0
    for engine in engines:
        registry = engine.pool.adapters
        if not registry.live:
            continue
        names = {adapter.id: adapter.name for adapter in registry.live}
        largest = max(1, *(adapter.num_values for adapter in registry.live))
        for scheduler in _schedulers(engine):
            max_adapters += min(MAX_DEVICE_ADAPTERS, registry.capacity // largest)
            for found, sequences in ((running, scheduler.running), (waiting, scheduler.waiting)):
                found.update(names[used.id] for each in sequences for used in each.adapters)
    return {
        "max_lora": str(max_adapters),
        "running_lora_adapters": ",".join(sorted(running)),
        "waiting_lora_adapters": ",".join(sorted(waiting)),
    }


def _schedulers(engine: Engine) -> Iterable[Scheduler]:
    return (replica.scheduler for replica in engine.pool.replicas if isinstance(replica, Replica))


def _gauge(name: str, help_text: str, value: float, labels: dict[str, str]) -> Metric:
    gauge = GaugeMetricFamily(f"vllm:{name}", help_text, labels=list(labels))
    gauge.add_metric(list(labels.values()), value)
    return gauge
