"""The gauges that Kubernetes' endpoint picker reads, scraped as it does."""

import asyncio
import itertools
import json
import time

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from shardline_router.telemetry import exporter
from support import adapters
from support.server import SLOW, START_SECONDS, Server, wait_for

STEADY = "num_requests_waiting", "num_requests_running", "kv_cache_usage_perc", "cache_config_info"


def scrape(server):
    """Each gauge's one series, as the picker reads only the first."""
    families = {f.name: f for f in text_string_to_metric_families(server.fetch("/metrics")[2])}
    found = {}
    for name in (*STEADY, "lora_requests_info"):
        assert families[f"vllm:{name}"].type == "gauge"
        (found[name],) = families[f"vllm:{name}"].samples
    return found


def test_they_follow_the_load_and_the_adapters(tiny, tmp_path, stack):
    for seed, name in enumerate("abc"):
        adapters.lora(tiny, tmp_path / name, seed)
    listed = ",".join(f"{name}={tmp_path / name}" for name in "abc")
    flags = (
        "--served-model-name=tiny",
        "--max-batch-size=2",
        "--kv-cache-tokens=4096",
        "--speculate=0",
    )
    server = stack.enter_context(
        Server.serve(tiny, f"--lora-adapters={listed}", *flags, faults=True)
    )
    idle = scrape(server)
    assert [idle[name].value for name in STEADY] == [0, 0, 0, 1]
    assert idle["num_requests_running"].labels == {"engine": "0", "model_name": "tiny"}
    assert idle["cache_config_info"].labels == {
        "engine": "0",
        "block_size": "16",
        "num_gpu_blocks": "256",
    }

    def open_requests():
        return (load := server.load).running_requests + load.waiting_requests

    streams = []
    for number, model in enumerate(["b", "a", "c", "tiny", "a"], 1):
        body = {"model": model, "prompt": [number] * 512, "max_tokens": 1000, "seed": SLOW}
        streams.append(server.connect())
        stack.callback(streams[-1].close)
        streams[-1].request("POST", "/v1/completions", json.dumps(body | {"ignore_eos": True}))
        wait_for(lambda number=number: open_requests() == number)
    wait_for(lambda: server.load.kv_tokens_in_use >= 1024)

    start, busy = time.time(), scrape(server)
    assert (busy["num_requests_running"].value, busy["num_requests_waiting"].value) == (2, 3)
    assert 0.25 <= busy["kv_cache_usage_perc"].value < 0.75
    lora = busy["lora_requests_info"]
    assert start <= lora.value <= time.time()
    assert lora.labels == {
        "max_lora": "256",
        "running_lora_adapters": "a,b",
        "waiting_lora_adapters": "a,c",
    }

    for stream in streams:
        stream.close()
    server.wait_idle()
    after = scrape(server)
    assert [after[name] for name in STEADY] == [idle[name] for name in STEADY]
    assert after["lora_requests_info"].labels == idle["lora_requests_info"].labels
    assert after["lora_requests_info"].labels["running_lora_adapters"] == ""


def test_a_router_with_no_replica_has_one_series_of_each_for_all_its_models(tiny, tmp_path):
    models = [
        {"model-id": str(tiny), "served-model-name": name, "shards": f"unix:{tmp_path}/{name}"}
        for name in "ab"
    ]
    (config := tmp_path / "config.yaml").write_text(json.dumps({"models": models}))
    with Server("router", None, f"--config={config}") as router:
        wait_for(lambda: router.health("/health/live") == 200, START_SECONDS)
        gauges = scrape(router)
    assert gauges["num_requests_waiting"].labels == {"engine": "0", "model_name": ""}
    assert gauges["cache_config_info"].labels["num_gpu_blocks"] == ""
    assert gauges["lora_requests_info"].labels["max_lora"] == "0"


def test_endless_scrapes_renew_the_gauges_each_time_but_not_every_series(monkeypatch):
    monkeypatch.setattr(exporter, "_SECONDS_BETWEEN_RENDERS", 0)
    monkeypatch.setattr(exporter, "_FULL_RENDERS_PER_SECOND", 0)
    page, renders, full_renders = exporter.Exporter(), itertools.count(1), itertools.count(1)
    page.picker_gauges = lambda: [GaugeMetricFamily("renders", "", next(renders))]
    page.memory_usage = lambda: next(full_renders)

    async def scrape_often():
        return [await page.scrape() for _ in range(150)][-1]

    last = asyncio.run(scrape_often())
    assert b"\nrenders 150.0" in last and b"memory_usage_ratio 100.0" in last
    monkeypatch.setattr(exporter, "_FULL_RENDERS_PER_SECOND", 1e9)
    assert b"memory_usage_ratio 250.0" in asyncio.run(scrape_often())
