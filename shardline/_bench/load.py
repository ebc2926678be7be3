"""Sends one workload to one server, and times it."""

import asyncio
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle, pairwise

import aiohttp

from shardline._bench.workloads import Workload
from shardline._errors import CommandError

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=600)


@dataclass
class Measurement:
    """The timings of one run of a workload."""

    tokens_per_second: float = 0
    first_token_seconds: list[float] = field(default_factory=list)
    arrivals: list[list[float]] = field(default_factory=list)  # each request's token times

    @property
    def between_token_seconds(self) -> list[float]:
        return [b - a for times in self.arrivals for a, b in pairwise(times)]


def throughput(measurement: Measurement) -> float:
    """The usual metric for `turns.Results`."""
    return measurement.tokens_per_second


async def model_name(url: str) -> str:
    try:
        async with (
            aiohttp.ClientSession(timeout=_TIMEOUT) as session,
            session.get(f"{url}/v1/models") as reply,
        ):
            reply.raise_for_status()
            return str((await reply.json())["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError, LookupError, ValueError) as error:
        raise CommandError(f"{url} does not list a model at /v1/models: {error}") from None


async def measure(
    url: str,
    workload: Workload,
    prompts: list[list[int]],
    models: Sequence[str] = (),
    measurement: Measurement | None = None,
) -> Measurement:
    """Sends the prompts to /v1/completions, `workload.streams` of them at a time.

    Requests cycle through `models`, which defaults to the first that the server lists. Pass a
    `measurement` to read the timings while tokens are still arriving.
    """
    measurement, queue = (
        measurement or Measurement(),
        zip(prompts, cycle(models or [await model_name(url)])),
    )
    body = {
        "max_tokens": workload.output_tokens,
        "temperature": workload.temperature,
        "top_p": workload.top_p,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
        **workload.fields,
    }

    async def stream(session: aiohttp.ClientSession) -> None:
        for prompt, model in queue:
            sent, request = time.perf_counter(), body | {"prompt": prompt, "model": model}
            measurement.arrivals.append(arrivals := list[float]())
            await _request(session, url, request, workload.output_tokens, arrivals)
            measurement.first_token_seconds.append(arrivals[0] - sent)

    # One connection per request, as llama-server closes it after a stream without saying so.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=_TIMEOUT) as session:
        start = time.perf_counter()
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(workload.streams):
                    tasks.create_task(stream(session))
        except* (CommandError, aiohttp.ClientError, TimeoutError) as errors:
            raise CommandError(f"{workload.name} on {url}: {errors.exceptions[0]}") from None
        seconds = time.perf_counter() - start
    tokens = (
        sum(map(len, prompts)) if workload.counts_input else len(prompts) * workload.output_tokens
    )
    measurement.tokens_per_second = tokens / seconds
    return measurement


async def _request(
    session: aiohttp.ClientSession,
    url: str,
    body: dict[str, object],
    output_tokens: int,
    arrivals: list[float],
) -> None:
    generated = None
    async with session.post(f"{url}/v1/completions", json=body) as reply:
        if reply.status != 200:
            raise CommandError(f"status {reply.status}: {(await reply.text())[:500]}")
        async for line in reply.content:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            event = json.loads(line[5:])
            if "error" in event:
                raise CommandError(str(event["error"]))
            if event.get("choices"):
                arrivals.append(time.perf_counter())
            generated = (event.get("usage") or {}).get("completion_tokens", generated)
    if not arrivals or (generated or len(arrivals)) != output_tokens:
        raise CommandError(
            f"{generated or len(arrivals)} tokens came, not {output_tokens}; "
            "does it honour ignore_eos?"
        )
    del arrivals[output_tokens:]  # some servers close with an event that has no token
