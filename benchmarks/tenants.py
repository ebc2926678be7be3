"""One key's time to the first token, beside a polite neighbour and beside a flood.

The victim sends one request at a time, with random pauses. A polite neighbour does the same. A
flood keeps hundreds of requests open, with short and long prompts, and retries a 429 at once. It
comes from another process, so that it does not delay the victim's clock.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Event

import aiohttp

from serving import serving
from shardline import _hub
from shardline._bench.workloads import Prompts
from shardline_router.text.tokenizer import Tokenizer

FLOOD_PROMPTS, FLOOD_REPLY = (16, 16, 64, 1000), 64
VICTIM_REPLY, MEAN_PAUSE_SECONDS = 4, 0.3
FILL_SECONDS = 5  # for which the flood has the server to itself first
ONE_KEY_SECONDS = 30  # On the flood's key, 100 requests would take an hour.


class Caller:
    """Streams completions with one key, and counts their tokens and refusals."""

    def __init__(self, url: str, key: str, tokenizer: Path) -> None:
        self._url, self._prompts = f"{url}/v1/completions", Prompts(Tokenizer(tokenizer), None)
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"authorization": f"Bearer secret-{key}"},
            timeout=aiohttp.ClientTimeout(total=None),
        )
        self.counts: Counter[str] = Counter()

    async def complete(self, prompt_tokens: int, max_tokens: int) -> float:
        """Returns the seconds to the first token, with those of the refused tries."""
        body = {"prompt": self._prompts.take(prompt_tokens), "max_tokens": max_tokens}
        data = json.dumps(body | {"ignore_eos": True, "stream": True, "temperature": 0})
        start, first = time.perf_counter(), 0.0
        while not first:
            async with self.session.post(self._url, data=data) as reply:
                if reply.status == 429:
                    self.counts["refusals"] += 1
                    await reply.read()
                    continue
                reply.raise_for_status()
                async for line in reply.content:
                    if line.startswith(b"data: {"):
                        self.counts["tokens"] += 1 if first else 1 + prompt_tokens
                        first = first or time.perf_counter()
        return first - start


def neighbour(
    url: str, tokenizer: Path, streams: int, lengths: Sequence[int], stop: Event
) -> dict[str, float]:
    """Sends until `stop` is set, politely if it has one stream. Returns its counts per second."""

    async def stream(caller: Caller) -> None:
        while True:
            await asyncio.sleep(random.uniform(0, 2 * MEAN_PAUSE_SECONDS) * (streams == 1))
            await caller.complete(
                random.choice(lengths), FLOOD_REPLY if streams > 1 else VICTIM_REPLY
            )

    async def run() -> dict[str, float]:
        caller, start = Caller(url, "neighbour", tokenizer), time.perf_counter()
        async with caller.session, asyncio.TaskGroup() as group:
            tasks = [group.create_task(stream(caller)) for _ in range(streams)]
            await asyncio.to_thread(stop.wait)
            for task in tasks:
                task.cancel()
        seconds = time.perf_counter() - start
        return {name: caller.counts[name] / seconds for name in ("tokens", "refusals")}

    return asyncio.run(run())


async def victim(
    url: str, key: str, tokenizer: Path, length: int, count: int, max_seconds: float | None
) -> list[float]:
    """Its times to the first token. One that is cut off counts with the time until then."""
    caller, waits = Caller(url, key, tokenizer), []
    async with caller.session:
        try:
            async with asyncio.timeout(max_seconds):
                for _ in range(count):
                    await asyncio.sleep(random.uniform(0, 2 * MEAN_PAUSE_SECONDS))
                    start = time.perf_counter()
                    waits.append(await caller.complete(length, VICTIM_REPLY))
        except TimeoutError:
            waits.append(time.perf_counter() - start)
    return waits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--requests", type=int, default=100, help="of the victim, in each case")
    parser.add_argument("--prompt-tokens", type=int, default=64, help="in each of those")
    parser.add_argument("--flood", type=int, default=300, help="requests that it keeps open")
    args = parser.parse_args()
    tokenizer = _hub.resolve(args.model_id, None, weights=False)
    cases = {
        "polite neighbour": ("victim", 1, [args.prompt_tokens], None),
        "flood": ("victim", args.flood, FLOOD_PROMPTS, None),
        "flood on the same key": ("neighbour", args.flood, FLOOD_PROMPTS, ONE_KEY_SECONDS),
    }
    keys = [{"name": name, "key": f"secret-{name}"} for name in ("victim", "neighbour")]
    context, polite_p99 = multiprocessing.get_context("spawn"), 0.0
    with tempfile.TemporaryDirectory() as folder, context.Manager() as manager:
        (path := Path(folder, "keys.json")).write_text(json.dumps({"keys": keys}))
        with (
            serving(model_id=args.model_id, quantize="int4", api_keys_file=path) as url,
            ProcessPoolExecutor(1, context) as pool,
        ):
            for case, (key, streams, lengths, max_seconds) in cases.items():
                stop = manager.Event()
                other = pool.submit(neighbour, url, tokenizer, streams, lengths, stop)
                try:
                    time.sleep(FILL_SECONDS)
                    waits = asyncio.run(
                        victim(url, key, tokenizer, args.prompt_tokens, args.requests, max_seconds)
                    )
                finally:
                    stop.set()
                p99 = sorted(waits)[-(-99 * len(waits) // 100) - 1]
                rates, polite_p99 = other.result(), polite_p99 or p99
                print(
                    f"{case}: {len(waits)} requests, p50 {statistics.median(waits) * 1e3:.0f} ms, "
                    f"p99 {p99 * 1e3:.0f} ms ({p99 / polite_p99:.2f}x), "
                    f"longest {max(waits) * 1e3:.0f} ms; the neighbour got {rates['tokens']:.0f} "
                    f"prompt and generated tokens/s, and {rates['refusals']:.0f} refusals/s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
