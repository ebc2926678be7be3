"""The fast paths that a streamed token takes, each compared with a simple version."""

import asyncio
from types import SimpleNamespace

import prometheus_client as prometheus
import pytest
from pydantic_core import to_json

from shardline_proto.generation_pb2 import GenerateStreamResponse
from shardline_router.api.grpc.render import GrpcRenderer
from shardline_router.api.openai.chunks import ChunkEncoder
from shardline_router.api.openai.render import ChatRenderer, CompletionRenderer, Echo
from shardline_router.api.openai.requests import ChatBody, CompletionBody
from shardline_router.core.reply import Event, Finish, Part, Token
from shardline_router.core.request import Request
from shardline_router.generation.job import Job
from shardline_router.runtime.budget import Allowance, MemoryBudget
from shardline_router.runtime.stream_waker import MAX_WAKES_PER_PASS, StreamWaker
from shardline_router.telemetry.histogram import Histogram


def event(text="", choice=0, finish=None, **more):
    return Event(choice, text, Token(7, -0.5), 0, (), finish, **more)


def chat():
    return ChatRenderer(
        ChatBody(messages=[{"role": "user", "content": "a"}], stream=True),
        SimpleNamespace(display=str),
    )


def echoing():
    request, body = Request("a"), CompletionBody(prompt="a", echo=True)
    return CompletionRenderer(body, request, None, Echo.of(request, [7], None))


@pytest.mark.parametrize("kind", [chat, echoing])
def test_a_chunk_from_a_template_has_the_same_bytes(kind):
    def renderer():
        choices = [kind(), kind()]
        return lambda e: {"model": "\0", "choices": [choices[e.choice].render([e])]}

    texts = ["first", "", '"\\', "\0", "\n\ndata: ", "%s{}", "é\u2028😀"]
    events = [event(text, choice) for text in texts for choice in (0, 1)]
    events += [
        event(parts=[Part("reasoning", "so")]),
        event(parts=[Part("tool_call", "{")]),
        event("b"),
    ]
    events += [event("c", finish=Finish.EOS)]
    expected = list(map(to_json, map(renderer(), events)))
    assert list(map(ChunkEncoder(renderer(), detailed=False).encode, events)) == expected


def test_coalescing_keeps_the_order_and_makes_no_message_of_64_kib():
    texts = [str(size) * size for size in (1, 5000, 5000, 5000, 5000, 20_000, 2, 3, *[100] * 500)]
    events = [Event(0, text, None, 0, (), None) for text in texts]
    sent = GrpcRenderer(None).stream_responses(None, events, coalesce=True)
    messages = list(map(GenerateStreamResponse.FromString, sent))
    assert [part.text for m in messages for part in (m, *m.following)] == texts
    assert [len(m.following) for m in messages[:3]] == [3, 0, 0] and len(messages) == 6
    assert all(m.ByteSize() < 64 << 10 for m in messages if m.following)


@pytest.mark.parametrize("labels", [(), ("method",)])
def test_a_histogram_reads_like_the_librarys(labels):
    prometheus.disable_created_metrics()
    ours = Histogram("name", "Meaning.", [0, 0.5, 3], *labels)
    theirs = prometheus.Histogram("name", "Meaning.", labels, buckets=[0, 0.5, 3], registry=None)
    for histogram in (ours, theirs):
        for value, amount in zip("abaabab", [0, 0.25, 0.5, 0.75, 3, 4, 1e9], strict=True):
            (histogram.labels(value) if labels else histogram).observe(amount)
    assert prometheus.generate_latest(ours) == prometheus.generate_latest(theirs)


def test_streams_wake_in_groups_and_a_waiting_stream_batches_its_tokens():
    async def run():
        waker, seen = StreamWaker(), []
        jobs = [
            Job(None, waker, Allowance(MemoryBudget(1 << 20), None, False))
            for _ in range(3 * MAX_WAKES_PER_PASS)
        ]

        async def read(number, job):
            job.generations.append(None)
            seen.append((number, len(await anext(job.batches()))))

        readers = [asyncio.create_task(read(*entry)) for entry in enumerate(jobs)]
        await asyncio.sleep(0)
        for job in jobs:
            job.put(event())
        readers.pop(MAX_WAKES_PER_PASS).cancel()  # while it waits to be woken
        await asyncio.sleep(0)
        for job in jobs:
            job.put(event())
        await asyncio.wait_for(asyncio.gather(*readers), 10)
        return seen

    later = range(MAX_WAKES_PER_PASS + 1, 3 * MAX_WAKES_PER_PASS)
    assert asyncio.run(run()) == [(n, 1) for n in range(MAX_WAKES_PER_PASS)] + [
        (n, 2) for n in later
    ]
