"""Sends one workload to one server, and times it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle, pairwise

import aiohttp
from pydantic_core import from_json

from shardline._bench.workloads import Workload
from shardline._errors import CommandError
from shardline.client import AsyncClient, ShardlineError

_GRPC = "grpc://"
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=600)
# Sends a prompt to a model, and appends the time of each token to the list.
_Send = Callable[[list[int], str, list[float]], Awaitable[None]]


@dataclass
class Measurement:
    """The timings of one run of a workload."""

    tokens_per_second: float = 0
    first_token_seconds: list[float] = field(default_factory=list)
    arrivals: list[list[float]] = field(default_factory=list)  # each request's token times

    @property
    def between_token_seconds(self) -> list[float]:
        return [b - a for times in self.arrivals for a, b in pairwise(times)]

    @property
    def decode_tokens_per_second(self) -> float | None:
        """The rate from the last request's first token until the first request's last token.

        Every request is decoding then. It is None if there is no such time.
        """
        start, end = max(t[0] for t in self.arrivals), min(t[-1] for t in self.arrivals)
        if end <= start:
            return None
        return sum(start < t <= end for times in self.arrivals for t in times) / (end - start)


def throughput(measurement: Measurement) -> float:
    """The usual metric for `turns.Results`."""
    return measurement.tokens_per_second


async def model_name(url: str) -> str:
    try:
        if url.startswith(_GRPC):
            async with AsyncClient(url.removeprefix(_GRPC)) as client:
                return (await client.info(timeout=10)).model_id
        async with (
            aiohttp.ClientSession(timeout=_TIMEOUT) as session,
            session.get(f"{url}/v1/models") as reply,
        ):
            reply.raise_for_status()
            return str((await reply.json())["data"][0]["id"])
    except ShardlineError as error:
        raise CommandError(f"{url} does not answer Info: {error}") from None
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

    A grpc:// URL gets them through Shardline's GenerateStream instead, with `coalesce`.
    Requests cycle through `models`, which defaults to the first that the server lists. Pass a
    `measurement` to read the timings while tokens are still arriving.
    """
    measurement, queue = (
        measurement or Measurement(),
        zip(prompts, cycle(models or [await model_name(url)])),
    )

    async def stream(send: _Send) -> None:
        for prompt, model in queue:
            sent = time.perf_counter()
            measurement.arrivals.append(arrivals := list[float]())
            await send(prompt, model, arrivals)
            measurement.first_token_seconds.append(arrivals[0] - sent)

    async with (_grpc if url.startswith(_GRPC) else _http)(url, workload) as send:
        start = time.perf_counter()
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(workload.streams):
                    tasks.create_task(stream(send))
        except* (CommandError, ShardlineError, aiohttp.ClientError, TimeoutError) as errors:
            raise CommandError(f"{workload.name} on {url}: {errors.exceptions[0]}") from None
        seconds = time.perf_counter() - start
    tokens = (
        sum(map(len, prompts)) if workload.counts_input else len(prompts) * workload.output_tokens
    )
    measurement.tokens_per_second = tokens / seconds
    return measurement


@contextlib.asynccontextmanager
async def _grpc(url: str, workload: Workload) -> AsyncIterator[_Send]:
    async def send(prompt: list[int], model: str, arrivals: list[float]) -> None:
        async for _ in client.stream(
            prompt, model=model, max_tokens=workload.output_tokens, ignore_eos=True,
            temperature=workload.temperature, top_p=workload.top_p, coalesce=True,
        ):  # fmt: skip
            arrivals.append(time.perf_counter())
        if len(arrivals) != workload.output_tokens:
            raise CommandError(f"{len(arrivals)} tokens came, not {workload.output_tokens}")

    async with AsyncClient(url.removeprefix(_GRPC)) as client:
        await client.info()  # connects, which should not be timed
        yield send


@contextlib.asynccontextmanager
async def _http(url: str, workload: Workload) -> AsyncIterator[_Send]:
    body = {
        "max_tokens": workload.output_tokens,
        "temperature": workload.temperature,
        "top_p": workload.top_p,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
        **workload.fields,
    }

    async def send(prompt: list[int], model: str, arrivals: list[float]) -> None:
        request = body | {"prompt": prompt, "model": model}
        await _request(session, url, request, workload.output_tokens, arrivals)

    # One connection per request, as llama-server closes it after a stream without saying so.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=_TIMEOUT) as session:
        yield send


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
        rest = b""
        # Reading all that has come, and not a line at a time, lets a busy client catch up.
        async for data in reply.content.iter_any():
            now, (*lines, rest) = time.perf_counter(), (rest + data).split(b"\n")
            for line in lines:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                event = from_json(line[5:])  # several times as fast as json.loads
                if "error" in event:
                    raise CommandError(str(event["error"]))
                if event.get("choices"):
                    arrivals.append(now)
                generated = (event.get("usage") or {}).get("completion_tokens", generated)
    if not arrivals or (generated or len(arrivals)) != output_tokens:
        raise CommandError(
            f"{generated or len(arrivals)} tokens came, not {output_tokens}; "
            "does it honour ignore_eos?"
        )
    del arrivals[output_tokens:]  # some servers close with an event that has no token
