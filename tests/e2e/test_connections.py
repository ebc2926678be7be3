"""Clients that offer upgrades, send pings, are slow, or open many connections."""

import contextlib
import json
import re
import resource
import subprocess
import threading

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from shardline_proto import generation_pb2 as pb
from shardline_proto.generation_pb2_grpc import GenerationStub
from support import raw_http
from support.raw_http import WORDY_CHAT, connect, request, response
from support.server import SHARDLINE, SLOW, Server, wait_for

BODY = {"prompt": "a", "max_tokens": 3, "seed": 1, "ignore_eos": True}
SEPARATE_CONNECTION = ("grpc.use_local_subchannel_pool", 1)


@pytest.fixture(scope="module")
def impatient(tiny):
    """A server with an idle timeout of 2 s, started with a soft limit of 256 open files."""
    program = "sh", "-c", 'ulimit -Sn 256 && exec "$0" "$@"', SHARDLINE
    with Server.serve(tiny, "--idle-timeout=2", faults=True, program=program) as running:
        yield running


def logged(server, request_id):
    return wait_for(lambda: re.search(f"request_id={request_id} (.*)", server.log))[1]


def text(reply):
    return json.loads(reply)["choices"][0]["text"]


@pytest.mark.parametrize("framing", [[], ["-H", "transfer-encoding: chunked"]])
def test_an_offer_to_upgrade_to_h2c_gets_a_normal_answer(server, framing):
    url = f"{server.url}/v1/completions"
    command = ["curl", "-sS", "--http2", *framing, "-d", json.dumps(BODY), "-w", "\n", url, url]
    replies = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    assert list(map(text, replies)) == [text(server.fetch("/v1/completions", BODY)[2])] * 2


def test_an_upgrade_offer_that_arrives_byte_by_byte(server):
    data = request("/v1/completions", BODY, "connection: Upgrade, HTTP2-Settings", "upgrade: h2c")
    with connect(server) as connection:
        for at in range(len(data)):
            connection.sendall(data[at : at + 1])
        assert text(response(connection).read()) == text(server.fetch("/v1/completions", BODY)[2])


def test_a_client_may_ping_throughout_a_long_call(server):
    pings = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(server.address, [*pings, SEPARATE_CONNECTION]) as channel:
        slow = pb.GenerateRequest(**BODY | {"seed": SLOW, "max_tokens": 12})
        assert len(GenerationStub(channel).Generate(slow).tokens) == 12


@pytest.mark.parametrize("path", ["/v1/completions", "/generate_stream"])
@pytest.mark.quick(path=["/v1/completions"])
def test_a_silent_stream_gets_keep_alive_comments(impatient, path):
    prompt = path + "1" * 2500  # its prefill takes several slow steps
    body = {"prompt": prompt, "max_tokens": 1, "seed": SLOW, "stream": True}
    body |= {"inputs": prompt, "parameters": {"max_new_tokens": 1, "seed": SLOW, "do_sample": True}}
    with contextlib.closing(impatient.client.stream("a", seed=SLOW, ignore_eos=True)) as other:
        next(other)
        status, _, stream = impatient.fetch(path, body)
    assert status == 200 and stream.startswith(": keep-alive\n\n")
    assert not any("error" in event for event in raw_http.events(stream.encode())[:1])
    impatient.wait_idle()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.quick(stream=[True])
def test_progress_restarts_the_idle_timer(impatient, stream):
    data = request(
        "/v1/chat/completions", WORDY_CHAT | {"stream": stream}, f"x-request-id: {stream}"
    )
    with connect(impatient, data) as connection:
        reply = raw_http.read_slowly(response(connection), 300_000, seconds=5)
    assert len(reply) > 10**7
    assert reply.endswith(b"[DONE]\n\n") if stream else len(json.loads(reply)["choices"]) == 8
    assert "outcome=ok" in logged(impatient, stream)


def test_a_whole_reply_that_is_not_read_is_logged_as_cancelled(impatient):
    with connect(impatient, request("/v1/chat/completions", WORDY_CHAT, "x-request-id: unread")):
        assert "outcome=cancelled" in logged(impatient, "unread")


def test_the_soft_limit_on_files_is_raised(impatient, stack):
    (router,) = [child for child in impatient.children() if "router" in child.cmdline()]
    soft, hard = router.rlimit(psutil.RLIMIT_NOFILE)
    assert soft == hard == resource.getrlimit(resource.RLIMIT_NOFILE)[1] > 256


def test_idle_connections_lock_nobody_out_even_with_few_files(tiny, stack):
    program = "sh", "-c", 'ulimit -n 256 && exec "$0" "$@"', SHARDLINE
    server = stack.enter_context(Server.serve(tiny, faults=True, program=program))
    assert "allows 64 connections on each port" in server.log
    slow = BODY | {"seed": SLOW, "max_tokens": 8, "stream": True}
    streaming = response(stack.enter_context(connect(server, request("/v1/completions", slow))))
    for opening in (b"", b"GET / HT", request("/generate", {"inputs": "a"})[:-1]):
        for _ in range(100):
            stack.enter_context(connect(server, opening))
    assert server.health() == server.health("/health/live") == 200
    assert text(server.fetch("/v1/completions", {"prompt": "a", "guided_regex": "ab"})[2]) == "ab"
    assert streaming.read().endswith(b"[DONE]\n\n")

    # Calls may not take the last few connections, so health answers even then.
    endless = request("/v1/completions", slow | {"max_tokens": 4000})
    for count, status in ((56, 200), (4, 429)):
        calls = [stack.enter_context(connect(server, endless)) for _ in range(count)]
        assert [response(call).status for call in calls] == [status] * count
    assert server.health() == 200


def test_pipelined_requests_are_answered_in_order_up_to_their_limit(server):
    def statuses(count):
        paths = ["/health", "/nowhere"] * (count // 2)
        data = "".join(f"GET {path} HTTP/1.1\r\n\r\n" for path in paths)
        received = b""
        with (
            connect(
                server, f"{data}GET / HTTP/1.1\r\nconnection: close\r\n\r\n".encode()
            ) as connection,
            contextlib.suppress(ConnectionResetError),
        ):
            received = connection.makefile("rb").read()
        return re.findall(rb"HTTP/1.1 (\d+)", received)

    assert statuses(16) == [b"200", b"404"] * 8 + [b"200"]
    assert statuses(18) == []


def test_the_number_of_headers_is_limited(server):
    def status(count):
        lines = ["a: b"] * (count - 2)
        with connect(server, request("/v1/completions", BODY, *lines)) as connection:
            return response(connection).status

    assert (status(512), status(513)) == (200, 400)


def test_grpc_calls_that_never_send_their_message_lock_nobody_out(server, stack):
    never = threading.Event()
    stack.callback(never.set)
    channel = stack.enter_context(grpc.insecure_channel(server.address, [SEPARATE_CONNECTION]))
    stalled = [
        channel.stream_unary(method).future(iter(never.wait, True))
        for method in ("/shardline.v1.Generation/Generate", "/grpc.health.v1.Health/Check")
        for _ in range(40)
    ]
    assert server.client.generate("a", max_tokens=1, timeout=30).tokens
    health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
    assert health.status == health.SERVING
    ended = wait_for(lambda: [call for call in stalled[:40] if call.done()])
    assert "while others waited" in ended[0].details()
