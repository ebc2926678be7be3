"""The engine admits a call on its counts alone, before the call's requests are built."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from shardline_proto import shard_pb2 as pb
from shardline_router.core.errors import ErrorKind, RequestError, invalid
from shardline_router.core.limits import Caps
from shardline_router.core.request import ChoiceCounts
from shardline_router.engine.engine import Engine, EngineOptions
from shardline_router.runtime.budget import MemoryBudget
from shardline_router.runtime.stream_waker import StreamWaker
from shardline_router.telemetry.calls import Call, Telemetry, TraceOptions
from shardline_router.text.tokenizer import Tokenizer

CAPACITY = 4


class Pool:
    """Stands for replicas that already hold `num_requests`."""

    unready, referral = "the shards are starting", None

    def __init__(self, num_requests, ready):
        limits = SimpleNamespace(max_concurrent_requests=CAPACITY)
        self.model_info = SimpleNamespace(limits=limits, info=pb.ShardInfo()) if ready else None
        self.num_requests = num_requests

    def __len__(self):
        return self.num_requests


def make_engine(model, num_requests=0, ready=True, draining=False):
    options = EngineOptions(Caps(), True, False, 1)
    telemetry = Telemetry("model", TraceOptions())
    engine = Engine(
        "model",
        Tokenizer(model),
        Pool(num_requests, ready),
        telemetry,
        options,
        MemoryBudget(1 << 30),
        StreamWaker(),
    )
    engine.draining = draining
    return engine


async def refusal(engine, n, make_requests):
    with engine.memory_budget.allowance(None) as allowance:
        call = Call(engine.telemetry, "route", {}, allowance)
        call.request_bytes = 1 << 20  # so that `make_requests` runs on a worker thread
        with pytest.raises(RequestError) as raised:
            async with engine.generate(call, ChoiceCounts(1, n, n), make_requests, stream=False):
                pass
    return raised.value


@pytest.mark.parametrize(
    ("state", "n", "kind", "text"),
    [
        ({"ready": False}, 1, ErrorKind.UNAVAILABLE, "not ready"),
        ({"draining": True}, 1, ErrorKind.UNAVAILABLE, "stopping"),
        ({"num_requests": CAPACITY - 1}, 2, ErrorKind.OVERLOADED, "is full"),
        ({}, 10**9, ErrorKind.INVALID, "more replies than"),
        ({}, 0, ErrorKind.INVALID, "at least 1"),
    ],
)
def test_a_refused_call_builds_no_request(tiny, state, n, kind, text):
    async def run():
        return await refusal(make_engine(tiny, **state), n, lambda: built.append(n))

    built = []
    error = asyncio.run(run())
    assert error.kind is kind and text in str(error) and not built


def test_an_admitted_call_holds_its_capacity_until_it_fails(tiny):
    proceed = threading.Event()

    def slow_and_invalid():
        proceed.wait(30)
        raise invalid("prompt", "is bad")

    async def run():
        engine = make_engine(tiny)
        first = asyncio.create_task(refusal(engine, CAPACITY, slow_and_invalid))
        await asyncio.sleep(0)
        second = await refusal(engine, 1, None)
        proceed.set()
        assert second.kind is ErrorKind.OVERLOADED
        assert (await first).field == "prompt" and engine.open_requests == 0

    asyncio.run(run())
