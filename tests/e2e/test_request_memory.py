"""Limits on the router memory that requests may use. benchmarks/limits.py measures the peak."""

import contextlib
import json
import select

import grpc
import pytest

from shardline import ShardlineError
from shardline_proto import generation_pb2 as pb
from shardline_proto.generation_pb2_grpc import GenerationStub
from support import models, raw_http
from support.raw_http import WORDY_CHAT, connect, request, response
from support.server import Server, wait_for

KEY = "sesame"
AUTHORIZATION = f"authorization: Bearer {KEY}"
USAGE = "shardline_request_memory_usage_ratio"
DIGITS = "1," * 2_000_000


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 12, "intermediate_size": 16, "num_hidden_layers": 1}
    return models.llama(tmp_path_factory.mktemp("long"), max_position_embeddings=32768, **sizes)


@pytest.fixture(scope="module")
def server(model):
    """A server with the default limits."""
    with Server.serve(model, f"--api-key={KEY}", key=KEY) as running:
        yield running


@pytest.fixture(scope="module")
def small(model):
    with Server.serve(model, "--request-memory=16", "--idle-timeout=4") as running:
        yield running


def chat(text):
    return {"messages": [{"role": "user", "content": text}]}


def wait_until_memory_is_released(server):
    server.wait_idle()
    wait_for(lambda: server.metrics()[USAGE] == 0)


def test_every_call_that_tokenizes_has_a_limit(server):
    status, _, text = server.fetch("/chat_tokenize", chat(DIGITS), authorization="")
    assert status in (413, 422) and len(text) < 300
    for path, body in (("/chat_tokenize", chat(DIGITS)), ("/tokenize", {"inputs": DIGITS})):
        status, reply = server.http(path, body)
        assert status == 422 and "more than 262144 tokens" in reply["error"]
    with pytest.raises(ShardlineError, match="more than 262144 tokens"):
        server.client.tokenize(DIGITS)
    status, reply = server.http("/generate", {"inputs": DIGITS})
    assert status == 422 and "--max-input-tokens" in reply["error"]
    wait_until_memory_is_released(server)


def test_the_limit_on_tokenizing_is_exact(server):
    longest = "1" * 262144
    assert len(server.http("/tokenize", {"inputs": longest})[1]) == 262144
    assert server.http("/tokenize", {"inputs": longest + "1"})[0] == 422
    assert len(server.client.tokenize(longest).tokens) == 262144
    with pytest.raises(ShardlineError, match="more than 262144 tokens"):
        server.client.tokenize(longest + "1")


def test_a_huge_prompt_can_still_be_truncated(server):
    ending = models.english()
    options = {"max_tokens": 1, "prompt_logprobs": True, "truncate": 300}
    huge, short = (server.client.generate(text + ending, **options) for text in (DIGITS, "1,"))
    assert len(huge.prompt_tokens) == 300 and huge.prompt_tokens == short.prompt_tokens


@pytest.mark.parametrize(
    ("path", "headers", "fraction"),
    [("/generate", [AUTHORIZATION], 0.7), ("/chat_tokenize", [], 0.15)],
)
def test_300_unfinished_bodies_share_one_budget(server, path, headers, fraction):
    unfinished = request(path, b" " * 4_000_000, *headers)[:-1]
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(connect(server, unfinished)) for _ in range(300)]
        capacity = int(fraction * (384 << 20) / 4_000_000)

        def answered():
            poll = select.poll()
            for connection in connections:
                poll.register(connection, select.POLLIN)
            return {fd for fd, _ in poll.poll(0)}

        refused = wait_for(lambda: len(fds := answered()) >= 300 - capacity and fds)
        reply = response(next(c for c in connections if c.fileno() in refused))
        assert (reply.status, reply.headers["retry-after"]) == (429, "1")
        assert b"--request-memory" in reply.read()
        assert fraction / 2 < server.metrics()[USAGE] <= fraction
        assert server.http("/v1/completions", {"prompt": "a", "max_tokens": 1})[0] == 200
    wait_until_memory_is_released(server)


def test_a_reply_that_is_sure_to_be_too_large_is_refused_before_any_work(server):
    steps = server.load.steps
    scored = {"prompt": [5] * 2000, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 1}
    endless = {"prompt": "a", "n": 128, "max_tokens": 30000, "ignore_eos": True}
    for body, field in (
        (scored, "logprobs"),
        (scored | {"stream": True}, "logprobs"),
        (endless, "n"),
    ):
        status, reply = server.http("/v1/completions", body)
        assert (status, reply["error"]["param"]) == (400, field)
        assert "the limit is 128, a third of --request-memory" in reply["error"]["message"]
    with pytest.raises(ShardlineError, match="--request-memory"):
        server.client.generate([5] * 2000, n=128, prompt_logprobs=True, top_logprobs=20)
    assert server.load.steps == steps


def test_128_choices_echo_a_long_prompt(server):
    prompt = "1" * 30000
    ids = [token.id for token in server.client.tokenize(prompt).tokens]
    body = {"prompt": ids, "n": 128, "echo": True, "max_tokens": 0}
    status, reply = server.http("/v1/completions", body)
    assert status == 200 and [choice["text"] for choice in reply["choices"]] == [prompt] * 128


def test_a_reply_that_grows_too_large_ends_but_a_stream_that_is_read_does_not(small):
    body = WORDY_CHAT | {"stop": "never"}  # a stop string makes its size unknown in advance
    status, reply = small.http("/v1/chat/completions", body)
    assert status == 413 and "stream it" in reply["error"]["message"]
    status, _, stream = small.fetch("/v1/chat/completions", body | {"stream": True, "n": 4})
    assert status == 200 and len(stream) > (16 << 20) / 3
    assert "error" not in raw_http.events(stream.encode())[-2]
    wait_until_memory_is_released(small)


def test_unread_streams_are_ended_with_an_error_when_memory_runs_out(small):
    data = request("/v1/chat/completions", WORDY_CHAT | {"stream": True})
    with connect(small, data) as connection:
        reply = response(connection)
        small.wait_idle()
        *_, error, done = raw_http.events(reply.read())
    assert "--request-memory" in error["error"]["message"] and done == b"[DONE]"
    wait_until_memory_is_released(small)


def test_grpc_readers_that_stopped_are_disconnected_when_their_messages_add_up(small, stack):
    message = pb.GenerateRequest(prompt="a", max_tokens=1500, top_logprobs=20, ignore_eos=True)
    options = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
    stub = GenerationStub(stack.enter_context(grpc.insecure_channel(small.address, options)))
    calls = [stub.GenerateStream(message) for _ in range(16)]
    wait_for(lambda: small.load.running_requests)
    wait_until_memory_is_released(small)
    for call in calls:
        with pytest.raises(grpc.RpcError):
            list(call)
    assert grpc.StatusCode.UNAVAILABLE in {call.code() for call in calls}
    assert small.client.generate("a", max_tokens=1).tokens


def test_the_objects_in_a_request_are_limited(server):
    def status(count, item):
        body = {"prompt": "a", "max_tokens": 1, "unknown": [item] * count}
        return server.fetch("/v1/completions", json.dumps(body).encode())

    assert status(131072 - 5, {})[0] == 200
    code, _, text = status(131072 - 4, {})
    assert code == 400 and "at most 131072 arrays, objects and keys" in text
    assert status(140_000, '\\"{')[0] == 200  # what is in a string does not count
    with pytest.raises(ShardlineError, match="at most 131072 fields"):
        server.client.generate(pb.Chat(messages=[pb.ChatMessage()] * 140_000))


def test_128_long_prompts_fit_the_default_budget_together(server):
    prompt = (models.english() * 100)[:50_000]
    message = pb.GenerateRequest(prompt=prompt, truncate=100, max_tokens=200, ignore_eos=True)
    metadata = [("authorization", f"Bearer {KEY}")]
    with grpc.insecure_channel(server.address) as channel:
        generate = GenerationStub(channel).Generate
        calls = [generate.future(message, metadata=metadata) for _ in range(128)]
        assert [len(call.result().tokens) for call in calls] == [200] * 128
