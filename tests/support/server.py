"""Real Shardline processes on real sockets."""

import contextlib
import http.client
import itertools
import json
import os
import random
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from shardline import Client
from support.faults.sitecustomize import HANG_ONCE, KILL, LONG_STEP, RAISE, SLOW

__all__ = ["HANG_ONCE", "KILL", "LONG_STEP", "RAISE", "SLOW"]

ROOT = Path(__file__).parents[2]
SHARDLINE = str(Path(sys.executable).with_name("shardline"))
# A shard's first start on a GPU compiles its kernels, while other tests take the other cores.
START_SECONDS = 420 if "SHARDLINE_GPU_CHECK" in os.environ else 180
# Each xdist worker has separate ports, below those that the system gives outgoing connections.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_ports = itertools.cycle(random.Random().sample(range(11000 + _WORKER, 32000, 64), 300))


def free_port():
    while True:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", next(_ports))) as s:
            return s.getsockname()[1]


def wait_for(condition, seconds=60):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def run(*args, **options):
    command = [SHARDLINE, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def gone(process):
    """A process counts as a zombie once its first thread ends, but the last closes its sockets."""
    try:
        return not process.is_running() or (
            process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        )
    except psutil.NoSuchProcess:
        return True


def _words(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


class Process:
    """A running `shardline` command. Leaving the `with` body stops it and prints its log.

    `faults` turns on support/faults/sitecustomize.py.
    """

    def __init__(self, *args, faults=False, env=None, program=(SHARDLINE,), cwd=None):
        env = os.environ | (env or {})
        if faults:
            paths = str(Path(__file__).with_name("faults")), env.get("PYTHONPATH")
            env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed on exit
        self.popen = subprocess.Popen(
            [*program, *map(str, args)], stdout=self._log, stderr=self._log, env=env, cwd=cwd
        )

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    def children(self):
        return psutil.Process(self.popen.pid).children(recursive=True)

    def router(self):
        """Waits for a live router among the children, and returns it."""
        return wait_for(lambda: next((c for c in self.children() if "router" in _words(c)), None))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.popen.poll() is None:
            family = self.children()
            self.popen.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.popen.wait(10)
            self.popen.kill()
            self.popen.wait()
            for child in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        print(self.log)
        self._log.close()


class Server(Process):
    """A `shardline serve` or `shardline router` on free ports, with a gRPC `client` for it."""

    def __init__(self, command, model, *flags, host="127.0.0.1", key=None, trust=None, **options):
        """`key` (an API key) and `trust` (a certificate's path) configure only the clients.

        `model` is None if a config file names the models.
        """
        self.key, self.trust = key, trust
        self.model, self.host = str(model), host
        self.port, self.grpc_port = free_port(), free_port()
        self.url, self.address = f"http://{host}:{self.port}", f"{host}:{self.grpc_port}"
        ports = f"--port={self.port}", f"--grpc-port={self.grpc_port}"
        if command == "serve" and "PYTEST_XDIST_WORKER" in os.environ:
            flags = "--threads=1", *flags  # a second one would spin, on another worker's core
        named = [] if model is None else [f"--model-id={model}"]
        super().__init__(command, *named, *ports, *flags, **options)
        self.client = Client(self.address, api_key=key, tls=trust and trust.read_bytes())

    @classmethod
    def serve(cls, model, *flags, **options):
        """Starts `shardline serve`, and waits until it is ready."""
        server = cls("serve", model, *flags, **options)
        try:
            server.wait_ready()
        except BaseException:
            server.__exit__()
            raise
        return server

    def __exit__(self, *_):
        self.client.close()
        super().__exit__()

    def connect(self):
        if self.trust:
            context = ssl.create_default_context(cafile=self.trust)
            return http.client.HTTPSConnection(self.host, self.port, timeout=120, context=context)
        return http.client.HTTPConnection(self.host, self.port, timeout=120)

    def http(self, path, body=None):
        """Returns the status and the parsed JSON body, which is None if empty."""
        status, _, text = self.fetch(path, body)
        return status, json.loads(text or "null")

    def fetch(self, path, body=None, method=None, **headers):
        """Returns the status, headers and text. It sends a POST if there is a `body`."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        if self.key:
            headers.setdefault("authorization", f"Bearer {self.key}")
        with contextlib.closing(self.connect()) as connection:
            data = body if body is None or isinstance(body, bytes) else json.dumps(body)
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
            reply = connection.getresponse()
            return reply.status, reply.headers, reply.read().decode()

    def metrics(self):
        lines = self.fetch("/metrics")[2].splitlines()
        pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in pairs}

    def health(self, path="/health"):
        assert self.popen.poll() is None, self.log
        try:
            return self.http(path)[0]
        except OSError:
            return None

    def wait_ready(self):
        wait_for(lambda: self.health() == 200, START_SECONDS)

    @property
    def load(self):
        return self.client.info().load

    def wait_idle(self):
        def is_idle():
            load = self.load  # once, as a request may move from one count to the other
            return not (load.running_requests or load.waiting_requests)

        wait_for(is_idle)
        assert self.load.kv_tokens_in_use == 0

    def shards(self):
        """Returns the shard processes, sorted by replica and then by rank."""
        found = []
        for child in self.children():
            if "shard" in (words := _words(child)):
                found.append(([w for w in words if w.startswith("--listen")], child))
        return [child for _, child in sorted(found, key=lambda entry: entry[0])]
