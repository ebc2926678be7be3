"""A standalone router and standalone shards, as on several hosts."""

import os
import shutil
import signal
import stat
import subprocess
import tempfile
from pathlib import Path

import grpc
import psutil
import pytest

from shardline import ShardlineError
from shardline_proto import shard_pb2 as pb
from shardline_proto.link import PROTOCOL_VERSION
from shardline_proto.shard_pb2_grpc import ShardStub
from support import models, traffic
from support.server import SHARDLINE, SLOW, Process, Server, free_port, run, wait_for

SECRET = {"SHARDLINE_SHARD_SECRET": "sesame"}


@pytest.fixture
def start(stack, tiny):
    class Start:
        def shard(self, listen, *flags, model=tiny, env=SECRET, **options):
            flags = f"--model-id={model}", f"--listen={listen}", "--threads=1", *flags
            return stack.enter_context(Process("shard", *flags, env=env, **options))

        def router(self, shards, *flags, model=tiny, env=SECRET, **options):
            return stack.enter_context(
                Server("router", model, f"--shards={','.join(shards)}", *flags, env=env, **options)
            )

    return Start()


def addresses(count, host="127.0.0.1"):
    return [f"{host}:{free_port()}" for _ in range(count)]


def refused(router, *words):
    wait_for(lambda: all(word in router.log for word in words))
    assert (router.health(), router.health("/health/live")) == (503, 200)


def test_with_no_flags_router_and_shard_meet_on_a_private_socket(stack, tiny):
    env = {"TMPDIR": stack.enter_context(tempfile.TemporaryDirectory())}
    router = stack.enter_context(Server("router", tiny, env=env))
    wait_for(lambda: router.health("/health/live") == 200)
    assert router.health() == router.http("/v1/completions", {"prompt": "a"})[0] == 503
    assert run("health", f"--router=127.0.0.1:{router.port}").returncode == 1
    assert run("health", f"--router=127.0.0.1:{router.port}", "--live").returncode == 0
    shard = stack.enter_context(Process("shard", f"--model-id={tiny}", env=env))
    router.wait_ready()
    assert router.client.generate("a", max_tokens=2).tokens
    (socket,) = Path(env["TMPDIR"]).glob("shardline-*/*")
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (socket, socket.parent))
    assert (
        "another shard is there" in run("shard", f"--model-id={tiny}", env=os.environ | env).stderr
    )
    shard.popen.terminate()
    assert shard.popen.wait(30) == 0


@pytest.mark.full  # the compose test has a short version
@pytest.mark.parametrize("rank", [0, 1])
def test_the_survivor_rejoins_a_shard_that_something_else_restarts(start, rank):
    listen_on, requests = addresses(2), traffic.requests(4, max_tokens=400)

    def shard(rank):
        return start.shard(
            listen_on[rank], "--num-shard=2", f"--rank={rank}", "--shm-dir=/nonexistent"
        )

    shards = [shard(0), shard(1)]
    # By name, in the wrong order, and one of them twice.
    router = start.router(
        [address.replace("127.0.0.1", "localhost") for address in listen_on[::-1]] + listen_on[:1]
    )
    router.wait_ready()
    undisturbed = traffic.Streams(router.client, requests).finish()
    streams = traffic.Streams(router.client, requests)
    wait_for(lambda: streams.tokens > 20)
    shards[rank].popen.kill()
    shards[rank].popen.wait()
    shard(rank)
    assert streams.finish() == undisturbed
    assert router.load.recoveries == 1 and shards[1 - rank].popen.poll() is None


def test_requests_fail_when_no_shard_comes_back(start):
    listen_on = addresses(1)
    shard, router = (
        start.shard(*listen_on, faults=True),
        start.router(listen_on, "--recovery-timeout=1"),
    )
    router.wait_ready()
    stream = router.client.stream("a", seed=SLOW, ignore_eos=True)
    next(stream)
    shard.popen.kill()
    with pytest.raises(ShardlineError, match=r"UNAVAILABLE.*no replica came back"):
        list(stream)
    assert router.http("/v1/completions", {"prompt": "a"})[0] == 503
    start.shard(*listen_on)
    router.wait_ready()
    assert router.client.generate("a", max_tokens=1).tokens


def test_a_shard_serves_one_router_then_frees_everything_for_the_next(start):
    listen_on = addresses(1)
    shard, first = start.shard(*listen_on), start.router(listen_on)
    first.wait_ready()
    reply = first.client.generate([5] * 4000, seed=1, max_tokens=4)
    second = start.router(listen_on)
    refused(second, "stands by")

    def mapped():
        return sum(
            area.size
            for area in psutil.Process(shard.popen.pid).memory_maps(grouped=False)
            if area.size > 50e6 and area.perms == "rw-p"
        )

    pool, before = first.client.info().limits.kv_cache_tokens * 2 * 2 * 2 * 32 * 2, mapped()
    second.popen.send_signal(signal.SIGSTOP)
    first.popen.kill()
    uncounted = (
        2 * 2**21
    )  # each layer's first huge page is a separate mapping, which `mapped` skips
    wait_for(lambda: mapped() <= before - (pool - uncounted))
    second.popen.send_signal(signal.SIGCONT)
    second.wait_ready()
    assert second.client.generate([5] * 4000, seed=1, max_tokens=4) == reply


def test_a_shard_refuses_whoever_lacks_the_secret(start, tmp_path):
    listen_on = addresses(1)
    start.shard(*listen_on)
    refused(start.router(listen_on, env={"SHARDLINE_SHARD_SECRET": "guess"}), "secret")
    with grpc.insecure_channel(*listen_on) as channel, pytest.raises(grpc.RpcError) as caught:
        next(ShardStub(channel).Run(iter([pb.Command(allocate=pb.Allocate(blocks=1))])))
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    (tmp_path / "secret").write_text("sesame\n", "utf-8-sig", newline="\r\n")
    assert run("health", f"--shard={listen_on[0]}").returncode == 1
    assert (
        run(
            "health", f"--shard={listen_on[0]}", f"--shard-secret-file={tmp_path}/secret"
        ).returncode
        == 0
    )


def test_mutual_tls(start, tmp_path):
    def openssl(name, *args):
        key = [
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
            "-nodes",
            "-keyout",
            f"{name}.key",
        ]
        command = [
            "openssl",
            "req",
            "-x509",
            *key,
            "-subj",
            f"/CN={name}",
            "-out",
            f"{name}.pem",
            *args,
        ]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    def tls(name, authority="ca"):
        openssl(
            name,
            "-CA",
            f"{authority}.pem",
            "-CAkey",
            f"{authority}.key",
            "-addext",
            "subjectAltName=DNS:localhost",
        )
        stem = tmp_path / name
        return (
            f"--shard-tls-cert={stem}.pem",
            f"--shard-tls-key={stem}.key",
            f"--shard-tls-ca={tmp_path}/ca.pem",
        )

    openssl("ca")
    openssl("rogue")
    port = free_port()
    start.shard(f"127.0.0.1:{port}", *tls("shard"))
    router = start.router([f"localhost:{port}"], *tls("router"))
    router.wait_ready()
    assert router.client.generate("a", max_tokens=1).tokens
    for flags, status in [(tls("friend"), 0), (tls("stranger", "rogue"), 1), ((), 1)]:
        assert (
            run("health", f"--shard=localhost:{port}", *flags, env=os.environ | SECRET).returncode
            == status
        )


def test_mismatched_shards_are_refused_at_the_handshake(start, tiny, tmp_path):
    listen_on = addresses(5)
    other = models.llama(tmp_path / "other", rms_norm_eps=0.1)
    retokenized = shutil.copytree(tiny, tmp_path / "retokenized")
    models.sentencepiece_tokenizer(retokenized, [])
    start.shard(listen_on[0], "--num-shard=2")
    start.shard(listen_on[1], "--num-shard=2", "--rank=1", model=other)
    start.shard(listen_on[2], "--replica-name=b", faults=True, env=SECRET | {"FAULT_PROTOCOL": "1"})
    start.shard(listen_on[3], "--replica-name=c", model=retokenized)
    router = start.router(listen_on)
    refused(router, "weights differ from its peers", f"version {PROTOCOL_VERSION + 1}", "tokenizer")
    start.shard(listen_on[4], "--num-shard=2", "--rank=1")
    router.wait_ready()
    wait_for(
        lambda: (
            f"{listen_on[1]} is refused: its weights differ from those being served" in router.log
        )
    )
    assert router.load.ready_replicas == 1


@pytest.fixture
def network(stack):
    """Three hosts and a switch, each a network namespace."""

    def ip(*args):
        subprocess.run(["ip", *args], check=True, capture_output=True)

    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    switch, *hosts = [f"shardline-{os.getpid()}-{i}" for i in range(4)]
    for name in (switch, *hosts):
        try:
            ip("netns", "add", name)
        except subprocess.CalledProcessError:
            pytest.skip("network namespaces are not allowed here")
        stack.callback(ip, "netns", "delete", name)
    ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
    for i, host in enumerate(hosts):
        ip(
            "-n",
            switch,
            "link",
            "add",
            f"port{i}",
            "up",
            "master",
            "bridge0",
            "type",
            "veth",
            "peer",
            "eth0",
            "netns",
            host,
        )
        ip("-n", host, "address", "add", f"10.77.0.{i + 1}/24", "dev", "eth0")
        for device in ("eth0", "lo"):
            ip("-n", host, "link", "set", device, "up")
    return hosts, lambda i, state: ip("-n", switch, "link", "set", f"port{i}", state)


@pytest.mark.full
def test_three_hosts_serve_through_a_cut_and_restored_link(network, start, stack, tmp_path):
    hosts, set_link = network

    def on(i, *program):
        return ("ip", "netns", "exec", hosts[i], *program)

    for rank in (0, 1):
        (shm_dir := tmp_path / str(rank)).mkdir()
        flags = "--num-shard=2", f"--rank={rank}", f"--shm-dir={shm_dir}"
        start.shard("0.0.0.0:9000", *flags, program=on(rank + 1, SHARDLINE))
    router = start.router(
        ["10.77.0.2:9000", "10.77.0.3:9000"], "--heartbeat-timeout=1.5", program=on(0, SHARDLINE)
    )
    wait_for(lambda: "Serving" in router.log)

    def stream():
        body = '{"prompt": "a", "max_tokens": 1500, "seed": 1, "ignore_eos": true, "stream": true}'
        return stack.enter_context(
            Process("-sN", f"{router.url}/v1/completions", "-d", body, program=on(0, "curl"))
        )

    def choices(curl):
        assert curl.popen.wait(180) == 0
        return [line.partition('"choices"')[2] for line in curl.log.split("\n\n")]

    undisturbed, disturbed = choices(stream()), stream()
    for cuts, host in enumerate((2, 1), 1):
        sent = len(disturbed.log)
        wait_for(lambda sent=sent: len(disturbed.log) > sent + 9000)
        set_link(host, "down")
        wait_for(lambda cuts=cuts: router.log.count("; 1 requests will be computed again") == cuts)
        set_link(host, "up")
    assert choices(disturbed) == undisturbed and len(undisturbed) == 1502
