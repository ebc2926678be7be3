"""What structured output and telemetry cost on chat16."""

import asyncio
import contextlib
import os
import statistics
import sys
import tempfile
import threading
import urllib.request
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest import mock

from serving import serving
from shardline import _hub
from shardline._bench.load import measure
from shardline._bench.workloads import WORKLOADS, Prompts
from shardline._cli.flags import DEFAULT_MODEL
from shardline_router.text.tokenizer import Tokenizer

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.collector import Collector

_PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "job": {"type": "string"}}
# Too long to finish, so that every reply has all its tokens.
_SCHEMA = {
    "type": "array",
    "minItems": 50,
    "items": {"type": "object", "properties": _PERSON, "required": list(_PERSON)},
}
# The server has no switch for its metrics.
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
        speeds: dict[str, list[float]] = {name: [] for name in sides}
        for turn in range(3):
            for name, (url, workload) in list(sides.items())[:: -1 if turn % 2 else 1]:
                with scraped(url) if url == watched else contextlib.nullcontext():
                    result = asyncio.run(measure(url, workload, prompts.of(workload)))
                speeds[name].append(result.tokens_per_second)
    for name, turns in speeds.items():
        ratio = statistics.median(turns) / statistics.median(speeds["plain"])
        print(f"{name}: {ratio:.3f}x, from {[round(speed, 1) for speed in turns]} tokens/s")
    print(len(collector.spans), "spans arrived")


if __name__ == "__main__":
    main()
