"""A soak test with 256 clients, some of which hang up or stop reading."""

import asyncio
import contextlib
import json
import random
import signal
import statistics
import time
from collections import Counter
from pathlib import Path

import aiohttp
import psutil
import pytest

from shardline import AsyncClient, ShardlineError
from support import schemas
from support.memory_probe import sitecustomize as memory_probe
from support.server import Server, wait_for

# How a client treats its stream, and the relative frequency of each habit.
HABITS = {"reads": 8, "hangs up": 2, "stalls": 1}
# How much an idle server may have grown since its warm-up, while its bounded caches fill.
# One leaked request keeps some 80 allocations alive, and hundreds of requests are served.
MAX_NEW_ALLOCATIONS = 8000  # live Python allocations, in the router and in the shard
MAX_NEW_MEGABYTES = 30  # resident in the two together, which also covers native memory


async def one_request(server, session, client, rng, habits):
    """Sends a random request to a random API, checks how it ends, and returns that outcome."""
    (habit,) = rng.choices(list(habits), list(habits.values()))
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
                *_, message = messages + [later async for later in stream]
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


def resident_megabytes(processes):
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # grammar compilers come and go
            total += process.memory_info().rss
    return total / 1e6


def probe(process, probe_folder):
    """Returns how many objects were garbage, and how many allocations are left."""
    process.send_signal(signal.SIGUSR1)
    report = probe_folder / str(process.pid)
    wait_for(report.exists)
    garbage, live = map(int, report.read_text().split())
    report.unlink()
    return garbage, live


def garbage_of_refusals(server, router, probe_folder):
    probe(router, probe_folder)
    with contextlib.closing(server.connect()) as connection:
        for _ in range(40):
            connection.request("POST", "/v1/completions", '{"prompt": "a", "top_p": 7}')
            reply = connection.getresponse()
            assert reply.status == 400 and reply.read()
    return probe(router, probe_folder)[0]


async def soak(server, seconds, habits, seeds):
    """Runs one client for each seed. Returns their outcomes, and samples of resident megabytes."""
    outcomes, memory, deadline = Counter(), [], time.monotonic() + seconds
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)

    async def client_loop(rng):
        while time.monotonic() < deadline:
            async with asyncio.timeout(180):
                outcomes[outcome := await one_request(server, session, client, rng, habits)] += 1
            await asyncio.sleep(2 * rng.random() * (outcome == "refused"))

    async with (
        aiohttp.ClientSession(connector=connector) as session,
        AsyncClient(server.address) as client,
        asyncio.TaskGroup() as tasks,
    ):
        for seed in seeds:
            tasks.create_task(client_loop(random.Random(seed)))
        while time.monotonic() < deadline:
            await asyncio.sleep(seconds / 30)
            memory.append(resident_megabytes(server.children()))
    return outcomes, memory


@pytest.mark.timeout(1000)
@pytest.mark.parametrize("seconds", [3, pytest.param(600, marks=pytest.mark.full)])
def test_every_request_ends_clearly_and_nothing_leaks(tiny, tmp_path, seconds):
    flags = "--kv-cache-tokens=8192", "--idle-timeout=3", "--threads=1"
    env = {"PYTHONPATH": str(Path(memory_probe.__file__).parent), "PROBE_FOLDER": str(tmp_path)}
    with Server.serve(tiny, *flags, env=env | {"LOG_LEVEL": "warn"}) as server:
        processes = [c for c in server.children() if memory_probe.ROLES.intersection(c.cmdline())]
        assert len(processes) == 2
        # The warm-up loads what is loaded on first use. It has no stalls, as each takes seconds.
        asyncio.run(soak(server, seconds / 10, HABITS | {"stalls": 0}, range(256, 512)))
        server.wait_idle()
        allocations = {process: probe(process, tmp_path)[1] for process in processes}
        megabytes = resident_megabytes(processes)

        outcomes, memory = asyncio.run(soak(server, seconds, HABITS, range(256)))
        server.wait_idle()
        print(dict(outcomes), "MB:", [round(sample) for sample in memory], server.load)
        assert set(outcomes) == {"answered", "refused", "hangs up", "stalls"}
        assert server.load.recoveries == 0 and "Traceback" not in server.log

        def memory_is_released():
            growth = [probe(p, tmp_path)[1] - before for p, before in allocations.items()]
            new_megabytes = resident_megabytes(processes) - megabytes
            print(f"new allocations: {growth}; new MB: {new_megabytes:.1f}")
            return max(growth) < MAX_NEW_ALLOCATIONS and new_megabytes < MAX_NEW_MEGABYTES

        wait_for(memory_is_released, 20)  # the last connections may still be closing
        # Under a flood, cycles from each refusal would make the collector stall every stream.
        assert garbage_of_refusals(server, server.router(), tmp_path) < 200
        wait_for(lambda: server.metrics()["shardline_request_memory_usage_ratio"] == 0)
    if seconds > 60:  # a long run also shows a slow drift under load
        assert statistics.median(memory[20:]) < 1.03 * statistics.median(memory[10:20])
