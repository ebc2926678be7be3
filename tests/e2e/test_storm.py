"""Seeded storms of faults. Each round ends in serving, or in an exit that names the cause, and no
stream ever differs from an undisturbed one. `-s` shows the counts; STORM_SEED picks the storm."""

import os
import random
import signal
import time
from collections import Counter

import pytest

from support import adapters, traffic
from support.host import BLOCKS, REDUCED, REFUSED, Host, expect_log, open_streams, signal_shard
from support.server import gone, wait_for

SHORT = {"kill": 1, "freeze": 1, "lost files": 1, "changed checkpoint": 1, "less memory": 1}
LONG = {
    "kill": 55,
    "freeze": 35,
    "lost files": 50,
    "changed checkpoint": 20,
    "cut-off checkpoint": 8,
    "less memory": 28,
    "checkpoint changed for good": 1,
    "checkpoint removed for good": 2,
    "memory lost for good": 1,
}
# These do not wait for their effect, so the round's next fault comes during the recovery.
QUICK = ("kill", "freeze", "lost files")
# The permanent faults, and words that the exit message must contain.
CAUSES = {
    "checkpoint changed for good": REFUSED,
    "checkpoint removed for good": "no .safetensors file",
    "memory lost for good": "free some memory",
}
REQUESTS = [
    request | {"model": "a" * (i % 2)}
    for i, request in enumerate(traffic.requests(12, max_tokens=150))
]


def rounds(counts, rng):
    """Yields rounds of up to three faults. All but the last of a round are QUICK."""
    faults = list(Counter(counts).elements())
    rng.shuffle(faults)
    while faults:
        size, chosen = rng.randint(1, 3), [faults.pop()]
        while faults and len(chosen) < size and chosen[-1] in QUICK:
            chosen.append(faults.pop())
        yield chosen


def inflict(fault, host, server, rank, rng):
    match fault:
        case "kill":
            signal_shard(server, rank)
        case "freeze":
            signal_shard(server, rank, signal.SIGSTOP)
        case "lost files":
            host.clean(rng.choice(["sockets", "files", "folders"]))
        case "changed checkpoint":
            host.change_checkpoint()
            with expect_log(server, REFUSED):
                signal_shard(server, rank)
            host.restore_checkpoint()
        case "cut-off checkpoint":
            os.truncate(host.weights, rng.randrange(1 << 20))
            with expect_log(server, f"exited: {host.weights}"):
                signal_shard(server, rank)
            host.restore_checkpoint()
        case "less memory":
            host.set_memory(BLOCKS - rng.choice([1, 1, 10, 100]))
            with expect_log(server, REDUCED):
                signal_shard(server, rank)
            if rng.random() < 0.8:  # or the shortage lasts into later rounds
                host.set_memory(BLOCKS)
        case "checkpoint changed for good":
            host.change_checkpoint()
            signal_shard(server, rank)
        case "checkpoint removed for good":
            host.weights.unlink()
            signal_shard(server, rank)
        case "memory lost for good":
            host.set_memory(120)
            signal_shard(server, rank)


@pytest.mark.parametrize(
    "counts",
    [SHORT, pytest.param(LONG, marks=[pytest.mark.full, pytest.mark.timeout(5400)])],
    ids=["5 faults", "200 faults"],
)
def test_a_storm_ends_in_serving_or_in_a_named_exit(tiny, stack, counts):
    seed, start = int(os.environ.get("STORM_SEED", 13)), time.monotonic()
    rng, seen = random.Random(seed), Counter()
    host = stack.enter_context(Host(tiny))
    adapters.lora(tiny, host.folder / "a")
    flags = "--num-shard=2", "--heartbeat-timeout=3", "--recovery-timeout=90"
    flags += (f"--lora-adapters=a={host.folder}/a",)
    server = stack.enter_context(host.serve(*flags))
    undisturbed = traffic.one_by_one(server.client, REQUESTS)

    for number, faults in enumerate(rounds(counts, rng)):
        print(f"round {number} at {time.monotonic() - start:.0f} s: {', '.join(faults)}")
        chosen, children = rng.sample(range(len(REQUESTS)), 4), server.children()
        expected, rank = [undisturbed[i] for i in chosen], rng.randrange(2)
        with open_streams(host, server, [REQUESTS[i] for i in chosen]) as streams:
            for fault in faults:
                time.sleep(rng.uniform(0, 0.5))
                seen["faults with all streams open"] += streams.open == len(chosen)
                inflict(fault, host, server, rank := 1 - rank, rng)
        errors, traces = streams.errors(), streams.traces()

        if cause := CAUSES.get(faults[-1]):
            assert all("UNAVAILABLE" in str(error) for error in errors)
            assert traces == [
                whole[: len(got)] for whole, got in zip(expected, traces, strict=True)
            ]
            assert server.popen.wait(60) == 1 and all(map(gone, children))
            last = server.log.splitlines()[-1]
            assert last.startswith("error: ") and cause in last
            assert "Traceback" not in server.log
            seen.update({"rounds that ended in an exit": 1, "streams cut short": len(traces)})
            host.restore_checkpoint()
            host.set_memory(BLOCKS)
            host.tmp.mkdir(exist_ok=True)
            server = stack.enter_context(host.serve(*flags))
        else:
            assert errors == [None] * len(chosen) and traces == expected
            server.wait_ready()
            assert server.health("/health/live") == 200
            seen.update({"rounds that ended in serving": 1, "whole streams": len(traces)})
        seen["tokens compared"] += sum(map(len, traces))

    assert traffic.Streams(server.client, REQUESTS).finish() == undisturbed
    server.wait_idle()
    assert len(server.children()) == 3 and "Traceback" not in server.log
    wait_for(lambda: not list(host.shm.glob("*")))
    assert seen["faults with all streams open"] > sum(counts.values()) / 2
    print(f"seed {seed}, {time.monotonic() - start:.0f} s, {counts}, {dict(seen)}")
