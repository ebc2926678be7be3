"""No stopped or stuck process, and no unread log, keeps `serve` waiting for ever."""

import contextlib
import os
import signal
import subprocess
import time

import psutil
import pytest

from shardline import Client, ShardlineError
from support import traffic
from support.host import Host, open_streams, signal_shard
from support.server import SHARDLINE, Process, Server, free_port, gone, wait_for


@pytest.fixture
def host(tiny):
    with Host(tiny) as host:
        yield host


def assert_fails(process, children, words):
    assert process.popen.wait(90) == 1 and all(map(gone, children))
    assert words in process.log.splitlines()[-1]


def test_a_stopped_router_is_noticed_and_sigterm_has_a_deadline(tiny):
    # Two servers run at once, as each case takes ten seconds of waiting.
    with (
        Server("serve", tiny, "--heartbeat-timeout=3") as restarted,
        Server(
            "serve", tiny, "--heartbeat-timeout=600", "--graceful-termination-timeout=1"
        ) as terminated,
    ):
        children = {}
        for server in (restarted, terminated):
            wait_for(lambda server=server: "Serving" in server.log, 180)
            children[server] = server.children()
            server.router().suspend()
        terminated.popen.terminate()
        wait_for(lambda: "the router is serving again" in restarted.log, 180)
        assert "the router gave no sign of life for 10 s; restarting it" in restarted.log
        assert restarted.health() == 200
        assert_fails(terminated, children[terminated], "did not stop within 11 s of SIGTERM")


@pytest.mark.full
def test_a_router_whose_event_loop_is_stuck_says_where(host):
    flags = "--heartbeat-timeout=3", "--max-restarts=1"
    with host.serve(*flags) as server, host.with_fault("stuck-router"):
        assert_fails(server, server.children(), "the router was stuck for 10 s, in wait_while")
        assert server.log.count("restarting it") == 1


@pytest.mark.full
def test_a_standalone_shard_whose_loading_is_stuck_says_where(host):
    flags = f"--model-id={host.model}", "--heartbeat-timeout=0.3", "--threads=1"
    with host.with_fault("stuck-loading"), Process("shard", *flags, env=host.env) as shard:
        assert_fails(shard, [], "loading made no progress for 10 s, in wait_while")


@pytest.mark.full
def test_a_shard_that_sends_heartbeats_but_cannot_be_reached_is_restarted(host):
    with (
        host.with_fault("stuck-listener"),
        host.serve("--heartbeat-timeout=3", "--num-shard=2") as server,
    ):
        assert host.clean("sockets") == 2
        signal_shard(server, 1)
        assert server.client.generate("a", max_tokens=1, timeout=120).tokens
        assert "shard 0 of replica 0 did not answer the router for 10 s" in server.log


@pytest.mark.full
def test_a_paused_server_goes_on_as_if_nothing_had_happened(host):
    """Suspends every process, as `docker pause` does, for longer than any deadline."""
    requests = traffic.requests(2, max_tokens=200)
    with host.serve("--heartbeat-timeout=3", "--num-shard=2") as server:
        undisturbed = traffic.one_by_one(server.client, requests)
        family = [psutil.Process(server.popen.pid), *server.children()]
        with open_streams(host, server, requests) as streams:
            for process in family:
                process.suspend()
            time.sleep(12)
            for process in family:
                process.resume()
        assert streams.finish() == undisturbed
        assert server.load.recoveries == 0 and not any(map(gone, family))


@pytest.fixture
def start_unread(host, stack):
    """Starts a command whose output goes to a pipe that is full already."""
    unread, full = os.pipe()
    stack.callback(os.close, unread)
    stack.callback(os.close, full)
    os.set_blocking(full, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(full, b"x")
    os.set_blocking(full, True)

    def start(command, *flags):
        words = [SHARDLINE, command, f"--model-id={host.model}", "--threads=1", *flags]
        process = subprocess.Popen(words, stdout=full, stderr=full, env=os.environ | host.env)
        stack.callback(process.kill)
        return process

    return start


@pytest.mark.full
def test_a_full_log_pipe_does_not_keep_a_crashed_shard_alive(host, start_unread):
    with host.with_fault("crash"):
        assert start_unread("shard").wait(90) == 1


def test_a_full_log_pipe_stops_neither_the_start_nor_a_restart_nor_the_exit(
    host, start_unread, stack
):
    port = free_port()
    stack.enter_context(host.with_fault("warn"))
    serve = start_unread("serve", "--port=0", f"--grpc-port={port}")
    client = stack.enter_context(Client(f"127.0.0.1:{port}"))

    def load():
        assert serve.poll() is None
        with contextlib.suppress(ShardlineError):
            return client.info().load

    wait_for(lambda: (now := load()) and now.ready_replicas, 180)
    children = psutil.Process(serve.pid).children()
    next(child for child in children if "shard" in child.cmdline()).kill()
    assert len(client.generate("a", max_tokens=3, ignore_eos=True, timeout=120).tokens) == 3
    assert load().recoveries == 1
    children += psutil.Process(serve.pid).children()
    serve.send_signal(signal.SIGTERM)
    assert serve.wait(60) == 0 and all(map(gone, children))
