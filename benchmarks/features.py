"""What structured output and telemetry cost on chat16."""

import asyncio
import contextlib
import os
import sys
import tempfile
import threading
import urllib.request
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest import mock

from serving import TURNS, serving
from shardline import _hub
from shardline._bench.load import Measurement, measure, throughput
from shardline._bench.turns import take_turns
from shardline._bench.workloads import WORKLOADS, Prompts
from shardline._cli.flags import DEFAULT_MODEL
from shardline_router.text.tokenizer import Tokenizer

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.collector import Collector

_PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "job": {"type": "string"}}
# No reply can complete this schema early, so every reply has max_tokens tokens.
_SCHEMA = {
    "type": "array",
    "minItems": 50,
    "items": {"type": "object", "properties": _PERSON, "required": list(_PERSON)},
}
# No flag turns metrics off, so a sitecustomize.py does.
_NO_METRICS = """
import prometheus_client as p
p.Histogram.observe = p.Counter.inc = lambda *_: None
"""


@contextlib.contextmanager
def scraped(url: str) -> Iterator[None]:
    done = threading.Event()

    def scrape() -> None:
        while not done.wait(5):
            urllib.request.urlopen(f"{url}/metrics").read()

    threading.Thread(target=scrape, daemon=True).start()
    yield
    done.set()


def main() -> None:
    prompts = Prompts(Tokenizer(_hub.resolve(DEFAULT_MODEL, None, weights=False)), None)
    chat = WORKLOADS["chat16"]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        Path(folder, "sitecustomize.py").write_text(_NO_METRICS)
        with mock.patch.dict(os.environ, PYTHONPATH=folder):
            bare = stack.enter_context(serving(quantize="int4"))
        collector = stack.enter_context(Collector())
        watched = stack.enter_context(serving(quantize="int4", otlp_endpoint=collector.address))
        sides = {
            "plain": (bare, chat),
            "schema": (bare, replace(chat, fields={"guided_json": _SCHEMA})),
            "traces and metrics": (watched, chat),
        }

        def run(name: str, _: int) -> Measurement:
            url, workload = sides[name]
            with scraped(url) if url == watched else contextlib.nullcontext():
                return asyncio.run(measure(url, workload, prompts.of(workload)))

        results = take_turns(sides, TURNS, run)
    for name in sides:
        speeds = [round(speed, 1) for speed in results.values(name, throughput)]
        print(f"{name}: {results.ratio(name, 'plain', throughput):.3f}x, from {speeds} tokens/s")
    print(len(collector.spans), "spans arrived")


if __name__ == "__main__":
    main()
