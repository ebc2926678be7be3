"""When memory, temporary files or the checkpoint change, a server recovers or says why not."""

import os
import shlex
import subprocess

import pytest

from shardline import ShardlineError
from support import adapters, traffic
from support.host import BLOCKS, REDUCED, REFUSED, Host, expect_log, open_streams, signal_shard
from support.server import SHARDLINE, Process, Server, gone, wait_for

REQUESTS = [
    request | {"model": name}
    for request, name in zip(traffic.requests(4, max_tokens=200), ["", "", "a", "a"], strict=True)
]
WHOLE_CONTEXT = {
    "input": [7] * (16 * BLOCKS - 200),
    "max_tokens": 200,
    "seed": 1,
    "ignore_eos": True,
}


@pytest.fixture(scope="module")
def running(tiny):
    """A host, its server, and the server's undisturbed replies to REQUESTS."""
    with Host(tiny) as host:
        adapters.lora(tiny, host.tmp / "a")  # so a /tmp cleaner removes the source too
        flags = "--num-shard=2", "--heartbeat-timeout=3", f"--lora-adapters=a={host.tmp}/a"
        with host.serve(*flags) as server:
            yield host, server, traffic.one_by_one(server.client, REQUESTS)


@pytest.fixture
def host(tiny):
    with Host(tiny) as host:
        yield host


def context(server):
    return server.client.info().limits.max_total_tokens


def test_a_shard_with_memory_for_one_block_less_rejoins_and_grows_back(running):
    host, server, undisturbed = running
    whole = traffic.one_by_one(server.client, [WHOLE_CONTEXT])
    with open_streams(host, server, [WHOLE_CONTEXT]) as streams:
        host.set_memory(BLOCKS - 1)
        with expect_log(server, REDUCED):
            signal_shard(server, 1)
    # The request runs as far as the smaller cache allows, and then waits for memory.
    wait_for(lambda: streams.tokens >= 184)
    assert (server.health(), context(server)) == (200, 16 * BLOCKS - 16)
    with pytest.raises(ShardlineError, match=r"INVALID_ARGUMENT.*4080"):
        server.client.generate(**WHOLE_CONTEXT)
    assert traffic.Streams(server.client, REQUESTS).finish() == undisturbed
    assert streams.traces() == [whole[0][:184]]

    recoveries, shards = server.load.recoveries, server.shards()
    host.set_memory(BLOCKS)
    assert streams.finish() == whole
    assert (context(server), server.load.recoveries) == (16 * BLOCKS, recoveries)
    assert server.shards() == shards


@pytest.mark.parametrize(
    "what", ["sockets", pytest.param("files", marks=pytest.mark.full), "folders"]
)
def test_a_shard_restarts_after_a_tmp_cleaner_has_run(running, what):
    host, server, undisturbed = running
    start, survivor = len(server.log), server.shards()[0]
    with open_streams(host, server, REQUESTS) as streams:
        assert host.clean(what)
        signal_shard(server, 1)
    assert streams.finish() == undisturbed and not gone(survivor)
    log = server.log[start:]
    assert "adapter" not in log and "ERROR" not in log and "Traceback" not in log
    assert log.count("a replica is lost") == 1


def test_shards_join_although_their_shared_memory_file_is_removed(running):
    host, server, undisturbed = running
    with host.with_fault("late-rank-1"), open_streams(host, server, REQUESTS) as streams:
        signal_shard(server, 1)
        (first_ranks_file,) = wait_for(lambda: list(host.shm.iterdir()))
        first_ranks_file.unlink()
    assert streams.finish() == undisturbed
    assert "was removed before every shard had it" in server.log


def test_a_changed_checkpoint_is_refused_until_it_is_put_back(running):
    host, server, undisturbed = running
    with open_streams(host, server, REQUESTS) as streams:
        host.change_checkpoint()
        with expect_log(server, REFUSED):
            signal_shard(server, 0)
        status, _, reason = server.fetch("/health")
        assert status == 503 and REFUSED in reason and streams.open == len(REQUESTS)
        host.restore_checkpoint()
    assert streams.finish() == undisturbed
    assert f"{host.model} has changed on disk" in server.log


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (Host.change_checkpoint, REFUSED),
        pytest.param(lambda host: host.set_memory(127), "free some memory", marks=pytest.mark.full),
    ],
    ids=["checkpoint", "memory"],
)
def test_a_permanent_fault_fails_liveness_and_then_exits(host, fault, cause):
    with host.serve("--recovery-timeout=1", "--num-shard=2") as server:
        children = server.children()
        fault(host)
        signal_shard(server, 0)
        wait_for(lambda: server.health("/health/live") == 503)
        assert cause in server.http("/health/live")[1]["reason"]
        assert server.popen.wait(60) == 1 and all(map(gone, children))
        last = server.log.splitlines()[-1]
        assert last.startswith("error: no replica could form") and cause in last
    assert not list(host.tmp.glob("shardline-*"))


@pytest.mark.full
def test_a_request_that_no_longer_fits_fails_alone(host):
    with host.serve("--recovery-timeout=30") as server:
        with open_streams(host, server, [WHOLE_CONTEXT]) as streams:
            host.set_memory(BLOCKS - 20)
            with expect_log(server, REDUCED):
                signal_shard(server, 0)
        assert server.client.generate("a", max_tokens=3).tokens
        with pytest.raises(ShardlineError, match=r"UNAVAILABLE.*lost memory"):
            streams.finish()
        server.wait_idle()


@pytest.mark.full
def test_standalone_processes_that_are_restarted_all_move_to_a_new_checkpoint(host, stack):
    """Acts as Docker Compose does, which restarts only the processes that exit."""
    addresses = [f"unix:{host.tmp}/{rank}" for rank in (0, 1)]

    def start(name):
        if name == "router":
            flags = f"--shards={','.join(addresses)}", "--recovery-timeout=20"
            return stack.enter_context(Server("router", host.model, *flags))
        flags = f"--model-id={host.model}", f"--listen={addresses[name]}", f"--shm-dir={host.shm}"
        return stack.enter_context(
            Process("shard", *flags, "--num-shard=2", f"--rank={name}", "--threads=1")
        )

    processes, last_log_lines = {name: start(name) for name in (0, 1, "router")}, {}
    processes["router"].wait_ready()
    before = traffic.one_by_one(processes["router"].client, REQUESTS[:1])
    host.change_checkpoint()
    processes[1].popen.kill()

    def restart_what_exits():
        for name, process in processes.items():
            if process.popen.poll() is not None:
                last_log_lines[name], processes[name] = process.log.splitlines()[-1], start(name)
        return "router" in last_log_lines and processes["router"].health() == 200

    wait_for(restart_what_exits, 180)
    assert REFUSED in last_log_lines["router"] and "has changed on disk" in last_log_lines[0]
    assert traffic.one_by_one(processes["router"].client, REQUESTS[:1]) != before


@pytest.mark.full
def test_standalone_shards_that_cannot_join_exit_with_their_router(host, stack):
    addresses = [f"unix:{host.tmp}/{rank}" for rank in (0, 1)]
    processes = [
        stack.enter_context(Process("shard", f"--model-id={host.model}", "--threads=1", *flags))
        for flags in (
            (f"--listen={addresses[0]}", "--rank=0", "--shard-weights=1,1"),
            (f"--listen={addresses[1]}", "--rank=1", "--shard-weights=2,1"),
        )
    ]
    flags = f"--shards={','.join(addresses)}", "--recovery-timeout=1"
    processes.append(stack.enter_context(Server("router", host.model, *flags)))
    for process in processes:
        assert process.popen.wait(120) == 1
        assert "its peers have another split" in process.log.splitlines()[-1]


def test_a_full_shm_dir_gives_a_one_line_error(tiny, tmp_path):
    # A real tmpfs of one page, which only this command sees.
    mount = f"mount -t tmpfs -o size=4k tmpfs {shlex.quote(str(tmp_path))}"
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{mount} && exec "$@"', "sh"]
    if os.uname().sysname != "Linux" or subprocess.run([*inside, "true"]).returncode:
        pytest.skip("mount namespaces are not allowed here")
    flags = f"--model-id={tiny}", "--port=0", "--grpc-port=0", "--num-shard=2"
    with Process("serve", *flags, f"--shm-dir={tmp_path}", program=(*inside, SHARDLINE)) as serve:
        assert serve.popen.wait(120) == 1
        (line,) = [line for line in serve.log.splitlines() if " INFO " not in line]
    assert line.startswith("error: ") and "No space left" in line
    assert str(tmp_path) in line and "--shm-dir" in line


def test_the_next_start_removes_a_killed_servers_folders_but_no_live_ones(running):
    host, _, _ = running
    live = set(wait_for(lambda: list(host.tmp.glob("shardline-*"))))
    (host.tmp / "shardline-notes").mkdir()

    def started():
        """Another `serve`, once it has made its folder and started its children."""
        flags = f"--model-id={host.model}", "--port=0", "--grpc-port=0"
        serve = Process("serve", *flags, env=host.env)
        wait_for(lambda: len(serve.children()) == 2)
        return serve

    with started() as killed:
        wait_for(lambda: "Serving" in killed.log)
        children = killed.children()
        killed.popen.kill()
        wait_for(lambda: all(map(gone, children)))
    (leftover,) = set(host.tmp.glob("shardline-tmp-*")) - live
    assert list(leftover.iterdir())
    with started():
        assert not leftover.exists()
    assert set(host.tmp.glob("shardline-*")) == live | {host.tmp / "shardline-notes"}
    assert all(len(list(folder.iterdir())) == 2 for folder in live)
