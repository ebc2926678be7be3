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
class Turn:
    tokens_per_second: float = 0
    first_token_seconds: list[float] = field(default_factory=list)
    arrivals: list[list[float]] = field(default_factory=list)  # of each request's tokens

    @property
    def between_token_seconds(self) -> list[float]:
        return [b - a for own in self.arrivals for a, b in pairwise(own)]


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
    turn: Turn | None = None,
) -> Turn:
    """Requests take turns among `models`; by default there is the server's first. A `turn` that
    is given fills as the tokens come."""
    turn, queue = turn or Turn(), zip(prompts, cycle(models or [await model_name(url)]))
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
            sent, own = time.perf_counter(), body | {"prompt": prompt, "model": model}
            turn.arrivals.append(arrivals := list[float]())
            await _request(session, url, own, workload.output_tokens, arrivals)
            turn.first_token_seconds.append(arrivals[0] - sent)

    # A connection each: llama-server closes them after a stream without saying so.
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
    turn.tokens_per_second = tokens / seconds
    return turn


async def _request(
    session: aiohttp.ClientSession,
    url: str,
    body: dict[str, object],
    wanted: int,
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
    if not arrivals or (generated or len(arrivals)) != wanted:
        raise CommandError(
            f"{generated or len(arrivals)} tokens came, not {wanted}; does it honour ignore_eos?"
        )
    del arrivals[wanted:]  # some servers close with an event that has no token
