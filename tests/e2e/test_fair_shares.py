"""Tenants and priorities on a full server. The shard is suspended while the queue is filled, so
the order in which the server ends the calls does not depend on timing."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from support.server import Server, wait_for

LIMIT = 48
KEYS = [
    {"name": "heavy", "weight": 3},
    {"name": "light"},
    {"name": "urgent", "priority_ceiling": -1},
    {"name": "capped", "max_open_requests": 4},
]


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.yaml"
    path.write_text(yaml.safe_dump({"keys": [k | {"key": f"secret-{k['name']}"} for k in KEYS]}))
    flags = (
        f"--api-keys-file={path}", f"--max-concurrent-requests={LIMIT}", "--max-batch-size=4",
        "--speculate=0", "--heartbeat-timeout=120", "--json-output",
    )  # fmt: skip
    with Server.serve(tiny, *flags, key="secret-light") as running:
        yield running
        running.wait_idle()


def complete(server, name, id="", **fields):
    """Returns the status, the headers and the parsed body."""
    body = {"prompt": "a", "max_tokens": 50, "ignore_eos": True, "temperature": 0} | fields
    key = f"Bearer secret-{name}"
    status, headers, text = server.fetch(
        "/v1/completions", body, authorization=key, x_request_id=id
    )
    return status, headers, json.loads(text)


@contextlib.contextmanager
def queueing(server):
    """Yields a function that queues a call, and a list that at the end has the calls' labels in
    the order in which they ended. All must succeed, and with the text of an undisturbed call."""

    def num_open():
        return (load := server.load).running_requests + load.waiting_requests

    def queue(name, label=None, n=1, **fields):
        expected = num_open() + n
        calls.append(pool.submit(complete, server, name, f"q-{label or name}", n=n, **fields))
        wait_for(lambda: num_open() == expected or calls[-1].done())

    def ended():
        lines = [line for line in server.log[start:].splitlines() if '"q-' in line]
        return [json.loads(line)["request_id"].removeprefix("q-") for line in lines]

    text = complete(server, "light", max_tokens=400)[2]["choices"][0]["text"].rstrip("\ufffd")
    calls, order, start, [shard] = [], [], len(server.log), server.shards()
    with ThreadPoolExecutor(2 * LIMIT) as pool:
        shard.suspend()
        try:
            wait_for(lambda: shard.status() == psutil.STATUS_STOPPED)
            yield queue, order
        finally:
            shard.resume()
    for status, _, body in (call.result() for call in calls):
        assert status == 200, body
        assert all(text.startswith(choice["text"].rstrip("\ufffd")) for choice in body["choices"])
    wait_for(lambda: len(ended()) == len(calls))
    order += ended()


def test_busy_tenants_get_tokens_in_proportion_to_their_weights(server):
    with queueing(server) as (queue, order):
        for name in ["light"] * 24 + ["heavy"] * 24:
            queue(name, max_tokens=200)
    # A third as many, and three or four more for the head start, which is alike for all weights.
    last_heavy = len(order) - order[::-1].index("heavy")
    assert 9 <= order[:last_heavy].count("light") <= 14


def test_a_full_server_refuses_only_the_tenant_that_fills_it(server):
    with queueing(server) as (queue, order):
        for _ in range(LIMIT // 4):
            queue("heavy", n=4)
        for priority in (0, -1):  # The ceiling makes both 0.
            status, headers, body = complete(server, "heavy", priority=priority)
            assert status == 429 and "is full" in body["error"]["message"]
            assert int(headers["retry-after"]) >= 1
        queue("light", max_tokens=5)
    assert order[0] == "light"


def test_an_urgent_call_passes_the_batch_work_that_fills_the_server(server):
    with queueing(server) as (queue, order):
        queue("urgent", "batch", n=LIMIT, priority=100)
        assert complete(server, "urgent", priority=100)[0] == 429
        queue("urgent", "usual", n=4)
        queue("light", "clamped", n=4, priority=-9, max_tokens=100)
        queue("urgent", "first", n=4, priority=-9, max_tokens=200)
    assert order == ["first", "usual", "clamped", "batch"]


def test_the_lowest_priority_progresses_while_urgent_work_waits(server):
    with queueing(server) as (queue, order):
        for _ in range(5):
            queue("urgent", n=4, priority=-1, max_tokens=200)
        queue("light", priority=1000, max_tokens=20)
    assert order.index("light") in (2, 3)


def test_a_tenants_own_limit_counts_its_replies(server):
    status, _, body = complete(server, "capped", n=5)
    assert status == 400 and "max_open_requests" in body["error"]["message"]
    with queueing(server) as (queue, _):
        queue("capped", n=3)
        assert complete(server, "capped", n=2)[0] == 429
        queue("capped")
    assert complete(server, "capped", n=4)[0] == 200
