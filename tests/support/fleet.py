"""Standalone shards with several routers, and steady traffic to disturb."""

import contextlib
import os
import re
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.server import ROOT, START_SECONDS, Process, Server, free_port, wait_for

# Steps are slowed, so that a reply of the tiny model stays open for a while.
ENV = {"SHARDLINE_SHARD_SECRET": "sesame", "FAULT_STEP_SECONDS": "0.01"}


class Shard(Process):
    def __init__(self, model, *flags, address=None):
        self.address = address or f"127.0.0.1:{free_port()}"
        flags = f"--model-id={model}", f"--listen={self.address}", "--threads=1", *flags
        super().__init__("shard", *flags, env=ENV, faults=True)


class Router(Server):
    def __init__(self, model, shards, *flags, env=None):
        self._env = ENV | (env or {})
        addresses = ",".join(shard.address for shard in shards)
        super().__init__("router", model, f"--shards={addresses}", *flags, env=self._env)

    def restart(self):
        """Waits for the process to exit, and starts another on the same ports."""
        self.popen.wait(120)
        Process.__exit__(self)
        Process.__init__(self, *self.popen.args[1:], env=self._env)

    def figure(self, name):
        """A metric, or None while the router does not listen."""
        assert self.popen.poll() is None, self.log
        with contextlib.suppress(OSError):
            return self.metrics()[name]

    @property
    def num_replicas(self):
        return self.figure("shardline_ready_replicas")

    @property
    def num_running(self):
        return self.figure("tgi_batch_current_size")


def wait_for_shares(routers, *shares):
    wait_for(lambda: [router.num_replicas for router in routers] == list(shares), START_SECONDS)


@contextlib.contextmanager
def repeating(calls):
    """Repeats each call on a thread of its own. Yields a list of results for each."""
    stopped, results = threading.Event(), [[] for _ in calls]

    def repeat(call, into):
        while not (into and stopped.is_set()):
            into.append(call())

    with ThreadPoolExecutor(len(calls)) as threads:
        futures = [threads.submit(repeat, *pair) for pair in zip(calls, results, strict=True)]
        try:
            yield results
        finally:
            stopped.set()
    for future in futures:
        future.result()


class Nginx(Process):
    """Runs the configuration of docs/fleet.md. The file `statuses` has each request's tries."""

    def __init__(self, folder, routers):
        if not (program := shutil.which("nginx")):
            pytest.skip("nginx is not installed")
        self.port = free_port()
        site = re.search(r"```nginx\n(.*?)```", (ROOT / "docs/fleet.md").read_text(), re.DOTALL)[1]
        site = site.replace("listen 8080", f"listen 127.0.0.1:{self.port}")
        for name, router in zip(("router-a", "router-b"), routers, strict=True):
            site = site.replace(f"{name}:3000", f"127.0.0.1:{router.port}")
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        paths = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
        self.statuses = folder / "statuses"
        user = "" if os.geteuid() else "user root;"  # Its default group may not exist.
        (folder / "nginx.conf").write_text(
            f"{user} daemon off; master_process off; pid {folder}/pid; error_log stderr crit;"
            f"events {{}} http {{ {paths} log_format tries $upstream_status;"
            f"access_log {self.statuses} tries;\n{site}}}"
        )
        flags = "-p", folder, "-c", folder / "nginx.conf", "-e", "stderr"
        super().__init__(*flags, program=(program,))

    def is_listening(self):
        assert self.popen.poll() is None, self.log
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
