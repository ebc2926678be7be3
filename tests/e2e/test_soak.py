"""256 clients, some of which hang up or stop reading."""

import asyncio
import contextlib
import json
import random
import statistics
import time
from collections import Counter

import aiohttp
import pytest

from shardline import AsyncClient, ShardlineError
from support import schemas
from support.server import Server


async def one_request(server, session, client, rng):
    habit = rng.choices(["reads", "hangs up", "stalls"], [8, 2, 1])[0]
    prompt = [rng.randrange(2, 400) for _ in range(rng.randint(5, 200))]
    count, schema = rng.randint(2, 40), rng.random() < 0.2 and schemas.varied(rng.randrange(200))
    options = {"max_tokens": count, "ignore_eos": True, "priority": rng.choice([0, 0, 0, -1])}

    async def misbehave():
        await asyncio.sleep(4 if habit == "stalls" else 0)
        return habit

    if rng.random() < 0.4:
        options |= {"constraint": {"json_schema": json.dumps(schema)}} if schema else {}
        try:
            async with contextlib.aclosing(
                client.stream(prompt, top_logprobs=5, **options)
            ) as stream:
                messages = [await anext(stream)]
                if habit != "reads":
                    return await misbehave()
                *_, message = messages + [own async for own in stream]
        except ShardlineError as error:
            assert error.code.name == "RESOURCE_EXHAUSTED", error
            return "refused"
        assert message.finish_reason and (schema or message.usage.completion_tokens == count)
        return "answered"
    path, body, end = rng.choice(
        [
            (
                "/v1/completions",
                {"prompt": prompt, "stream": True, "logprobs": 5, "guided_json": schema or None}
                | options,
                "[DONE]",
            ),
            (
                "/generate_stream",
                {
                    "inputs": str(prompt)[:200],
                    "parameters": {"max_new_tokens": count, "details": True},
                },
                "finish_reason",
            ),
        ]
    )
    async with session.post(server.url + path, json=body) as reply:
        if reply.status == 200 and habit != "reads":
            return await misbehave()
        text = await reply.text()
    if reply.status == 429 or '"overloaded"' in text:
        return "refused"
    assert reply.status == 200 and end in text and '{"error"' not in text, text
    return "answered"


async def soak(server, seconds):
    outcomes, memory, deadline = Counter(), [], time.monotonic() + seconds
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)

    async def client_loop(rng):
        while time.monotonic() < deadline:
            async with asyncio.timeout(180):
                outcomes[outcome := await one_request(server, session, client, rng)] += 1
            await asyncio.sleep(2 * rng.random() * (outcome == "refused"))

    async with (
        aiohttp.ClientSession(connector=connector) as session,
        AsyncClient(server.address) as client,
        asyncio.TaskGroup() as tasks,
    ):
        for seed in range(256):
            tasks.create_task(client_loop(random.Random(seed)))
        while time.monotonic() < deadline:
            await asyncio.sleep(seconds / 30)
            memory.append(sum(own.memory_info().rss for own in server.children()) / 1e6)
    return outcomes, memory


@pytest.mark.timeout(1000)
@pytest.mark.parametrize("seconds", [5, pytest.param(600, marks=pytest.mark.full)])
def test_every_request_ends_clearly_and_nothing_leaks(tiny, seconds):
    with Server.serve(
        tiny, "--kv-cache-tokens=8192", "--idle-timeout=3", "--threads=1", env={"LOG_LEVEL": "warn"}
    ) as server:
        outcomes, memory = asyncio.run(soak(server, seconds))
        server.wait_idle()
        print(dict(outcomes), "MB:", [round(own) for own in memory], server.load)
        assert set(outcomes) == {"answered", "refused", "hangs up", "stalls"}
        assert server.load.recoveries == 0 and "Traceback" not in server.log
    if seconds > 60:  # before that, caches are still filling
        assert statistics.median(memory[20:]) < 1.03 * statistics.median(memory[10:20])
