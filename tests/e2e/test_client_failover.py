"""The Python client with several routers, and with routers that die, freeze or refuse."""

import asyncio
import contextlib
import itertools
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
from google.rpc import error_details_pb2, status_pb2

from shardline import AsyncClient, Client, ShardlineError
from shardline_proto import generation_pb2 as pb
from shardline_proto import generation_pb2_grpc
from support.server import SLOW, Server, wait_for

Code = grpc.StatusCode
# Each step takes 0.25 s, so that a fault falls inside the stream.
SLOWLY = {"seed": SLOW, "max_tokens": 10, "ignore_eos": True, "top_logprobs": 2}
# What a mock router can do with a call, after it has sent some tokens.
BREAK = Code.UNAVAILABLE, None  # as a broken connection looks
STOPPING = Code.UNAVAILABLE, "UNAVAILABLE"
SHUTTING_DOWN = Code.CANCELLED, None
FULL = Code.RESOURCE_EXHAUSTED, "OVERLOADED"
REFUSE = Code.INVALID_ARGUMENT, "INVALID"
FAIL = Code.INTERNAL, "FAILED"
OLD = Code.UNIMPLEMENTED, None
TOKENS = [10, 11, 12, 13]


class MockRouter(generation_pb2_grpc.GenerationServicer):
    """Each call takes the next of `script`, and the last one repeats. An entry is a number of
    tokens to send and an ending, or None to serve the call."""

    def __init__(self, stack, *script, resumable=True, begins_streams=True):
        self.script = itertools.chain(script, itertools.repeat(script[-1]))
        self.peers, self.resumable, self.begins_streams = [], resumable, begins_streams
        server = grpc.server(ThreadPoolExecutor(4))
        generation_pb2_grpc.add_GenerationServicer_to_server(self, server)
        self.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        stack.callback(server.stop, 0)

    def Info(self, request, context):
        list(self._stream(0, context))
        return pb.InfoResponse(model_id=self.address)

    def GenerateStream(self, request, context):
        if not self.begins_streams:
            context.abort(Code.UNAVAILABLE, "not yet")
        return self._stream(0, context)

    def ResumeStream(self, request, context):
        (received,) = request.received
        assert received.seed == 7 and received.token_ids == TOKENS[: len(received.token_ids)]
        return self._stream(len(received.token_ids), context)

    def _stream(self, start, context):
        self.peers.append(context.peer())
        count, ending = next(self.script) or (len(TOKENS), None)
        for id in TOKENS[start : start + count]:
            yield pb.GenerateStreamResponse(
                token={"id": id},
                received={"seed": 7} if id == TOKENS[0] and self.resumable else None,
                total_usage={} if id == TOKENS[-1] else None,
            )
        if ending:
            code, reason = ending
            if reason:
                status = status_pb2.Status()
                info = error_details_pb2.ErrorInfo(reason=reason, domain="shardline")
                status.details.add().Pack(info)
                status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": 2}))
                details = "grpc-status-details-bin", status.SerializeToString()
                context.set_trailing_metadata([details])
            context.abort(code, "as scripted")


@pytest.fixture
def absent(stack):
    """Returns an address where nothing listens."""

    def address():
        closed = stack.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{closed.getsockname()[1]}"

    return address


@pytest.fixture(params=["blocking", "asyncio"])
def stream(request):
    """Reads a whole stream with a new client, and calls `on_count` with the count so far."""

    def blocking(address, on_message, settings, options):
        with Client(address, **settings) as client:
            for message in client.stream("a", **options):
                on_message(message)

    async def with_asyncio(address, on_message, settings, options):
        async with AsyncClient(address, **settings) as client:
            async for message in client.stream("a", **options):
                on_message(message)

    def read(address, on_count=lambda count: None, retry_seconds=120, **options):
        messages = []

        def on_message(message):
            messages.append(message)
            on_count(len(messages))

        arguments = address, on_message, {"retry_seconds": retry_seconds}, options
        if request.param == "asyncio":
            asyncio.run(with_asyncio(*arguments))
        else:
            blocking(*arguments)
        return messages

    return read


def refusal(call, *args, **options):
    with pytest.raises(ShardlineError) as caught:
        call(*args, **options)
    return caught.value.code, caught.value.reason


def test_a_stream_outlives_its_router(tiny, server, absent):
    expected = list(server.client.stream("a", **SLOWLY))
    with Server.serve(tiny, "--speculate=0", faults=True) as mortal:
        # With one address, it waits for the restart.
        messages = mortal.client.stream("a", **SLOWLY)
        first = next(messages)
        mortal.router().kill()
        assert [first, *messages] == expected

        async def with_several():
            async with AsyncClient([absent(), mortal.address, server.address]) as client:
                streams = [client.stream("a", **SLOWLY) for _ in range(2)]
                firsts = await asyncio.gather(*map(anext, streams))
                assert mortal.load.running_requests == 1
                family = mortal.children()
                for process in (mortal.popen, *family):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                for first, stream in zip(firsts, streams, strict=True):
                    assert [first] + [message async for message in stream] == expected
                for _ in range(3):
                    assert (await client.generate("a", max_tokens=1)).tokens

        asyncio.run(with_several())


@pytest.mark.full
def test_a_frozen_router_is_noticed(tiny, server, stream):
    expected = list(server.client.stream("a", **SLOWLY))
    with Server.serve(tiny, "--heartbeat-timeout=300", faults=True) as other:
        frozen = []

        def freeze(count):
            if count == 1:
                frozen.append((other if other.load.running_requests else server).router())
                frozen[0].suspend()

        try:
            assert stream([other.address, server.address], freeze, **SLOWLY) == expected
        finally:
            frozen[0].resume()


@pytest.mark.parametrize(
    ("script", "num_calls"),
    [
        ([(1, BREAK), (0, BREAK), (0, STOPPING), (0, FULL), (1, BREAK), None], 6),
        ([(1, (Code.INTERNAL, None)), None], 2),  # as from a proxy
        ([(4, BREAK)], 1),  # Only the status is lost.
        ([(2, STOPPING), None], 2),
        ([(0, BREAK), None], 2),
        ([(0, SHUTTING_DOWN), None], 2),
    ],
)
def test_a_stream_goes_on_at_one_address(stack, stream, script, num_calls):
    router = MockRouter(stack, *script)
    assert [message.token.id for message in stream(router.address)] == TOKENS
    assert len(router.peers) == num_calls


@pytest.mark.parametrize(
    ("script", "error", "num_calls"),
    [
        ([(1, STOPPING), (0, BREAK)], STOPPING, 2),  # It gave up, and has exited.
        ([(1, STOPPING), (0, SHUTTING_DOWN)], STOPPING, 2),
        ([(0, STOPPING)], STOPPING, 2),
        ([(0, FULL)], FULL, 1),
        ([(1, FULL)], FULL, 1),
        ([(1, FAIL)], FAIL, 1),
        ([(1, BREAK), (0, REFUSE)], REFUSE, 2),
        ([(1, BREAK), (0, OLD)], OLD, 2),
    ],
)
def test_one_address_is_not_waited_for_once_it_has_refused(stack, stream, script, error, num_calls):
    router = MockRouter(stack, *script)
    assert refusal(stream, router.address) == error
    assert len(router.peers) == num_calls


def test_a_refused_call_gets_a_new_connection_for_a_load_balancer(stack):
    router = MockRouter(stack, (0, STOPPING), None)
    with Client(router.address) as client:
        client.info()
    assert len(set(router.peers)) == 2


def test_an_error_says_how_long_to_wait(stack):
    with Client(MockRouter(stack, (0, FULL), (0, BREAK)).address) as client:
        for seconds in (2, None):
            with pytest.raises(ShardlineError) as caught:
                client.info()
            assert caught.value.retry_after == seconds


def test_a_stream_of_an_older_server_is_not_resumed(stack, stream):
    router = MockRouter(stack, (1, BREAK), None, resumable=False)
    assert refusal(stream, router.address) == BREAK


@pytest.mark.parametrize("ending", [REFUSE, OLD])
def test_a_router_that_cannot_resume_is_asked_only_once(stack, stream, ending):
    # Whichever is asked first, the stream begins on `first`.
    first = MockRouter(stack, (1, BREAK), (0, BREAK), (0, BREAK), None)
    other = MockRouter(stack, (0, ending), begins_streams=False)
    assert [message.token.id for message in stream([first.address, other.address])] == TOKENS
    assert len(other.peers) == 1


def test_calls_are_spread_and_skip_routers_that_cannot_serve(stack, absent):
    ready = [MockRouter(stack, None) for _ in range(2)]
    others = [MockRouter(stack, (0, ending)) for ending in (STOPPING, FULL)]
    with Client(f"{absent()}, " + ",".join(r.address for r in ready + others)) as client:
        for _ in range(20):
            client.info()
    assert all(len(router.peers) >= 8 for router in ready)
    assert all(router.peers for router in others)


def test_a_router_that_refuses_one_model_still_gets_calls_for_another(stack):
    standby, other = MockRouter(stack, (0, STOPPING), None), MockRouter(stack, None)
    with Client([standby.address, other.address]) as client:
        while not standby.peers:
            assert client.info(model="y").model_id == other.address
        answered = {client.info(model="x").model_id for _ in range(2)}
    assert answered == {standby.address, other.address}


def test_with_several_addresses_a_call_waits_for_a_restart_but_not_for_room(stack, absent):
    router = MockRouter(stack, (0, STOPPING), (0, BREAK), None, (0, FULL), (0, REFUSE))
    with Client([absent(), router.address]) as client:
        assert client.info().model_id == router.address
        assert [refusal(client.info) for _ in range(2)] == [FULL, REFUSE]


def test_servers_that_were_never_there_are_not_waited_for(absent, stream):
    for address in (absent(), [absent(), absent()]):
        assert refusal(stream, address, retry_seconds=1e6, timeout=60) == BREAK


def test_waiting_ends_with_its_bound_or_the_deadline(stack, stream):
    def broken():
        return MockRouter(stack, (1, BREAK), (0, BREAK))

    assert refusal(stream, broken().address, retry_seconds=0.2) == BREAK
    assert refusal(stream, broken().address, timeout=0.3) == (Code.DEADLINE_EXCEEDED, None)
    assert refusal(stream, (router := broken()).address, retry_seconds=0) == BREAK
    assert len(router.peers) == 1


def test_waiting_ends_when_it_is_cancelled_or_the_client_is_closed(stack):
    router = MockRouter(stack, (1, BREAK), (0, BREAK))
    with Client(router.address, retry_seconds=1e6) as client, ThreadPoolExecutor() as threads:
        reading = threads.submit(refusal, list, client.stream("a"))
        wait_for(lambda: len(router.peers) > 3)
        client.close()
        assert reading.result(60) == (Code.CANCELLED, None)

    async def cancel():
        router = MockRouter(stack, (1, BREAK), (0, BREAK))
        async with AsyncClient(router.address, retry_seconds=1e6) as client:
            messages = client.stream("a")
            await anext(messages)
            reading = asyncio.ensure_future(anext(messages))
            await asyncio.to_thread(wait_for, lambda: len(router.peers) > 3)
            reading.cancel()
            with pytest.raises(asyncio.CancelledError):
                await reading

    asyncio.run(cancel())


def test_the_forms_of_an_address(stack, absent):
    address = MockRouter(stack, None).address
    for given in (address.encode(), (address,), f" {address} ,", f"ipv4:{absent()},{address}"):
        with Client(given) as client:
            assert client.info().model_id == address
    for given in ([], ",", [address, 1], None):
        with pytest.raises(ShardlineError, match="`address` must be"):
            Client(given)
    with pytest.raises(ShardlineError, match="`retry_seconds` must be"):
        Client(retry_seconds="1")
