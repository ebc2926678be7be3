"""On PYTHONPATH, lets files in FAULT_FOLDER disturb running processes (see support.host)."""

import os
import sys
import time
import warnings
from pathlib import Path

FOLDER = Path(os.environ["FAULT_FOLDER"])


def wait_while(name):
    while (FOLDER / name).exists():
        time.sleep(0.5)


if "shard" in sys.orig_argv:
    from shardline_shard.common import machine
    from shardline_shard.distributed.rendezvous import Rendezvous
    from shardline_shard.runner.host import HostRunner
    from shardline_shard.serving.listener import Listener

    original_submit, original_group, original_restore = (
        HostRunner.submit,
        Rendezvous.group,
        Listener.restore,
    )

    def submit(self, *args):
        if (FOLDER / "slow-steps").exists():
            time.sleep(0.1)
        return original_submit(self, *args)

    def group(self, *args):
        if "--rank=1" in sys.orig_argv:
            wait_while("late-rank-1")
        return original_group(self, *args)

    def restore(self, *args):
        wait_while("stuck-listener")
        original_restore(self, *args)

    def free_memory():
        wait_while("stuck-loading")
        if (FOLDER / "warn").exists():
            warnings.warn("as torch does about an old driver", stacklevel=1)
        if (FOLDER / "crash").exists():
            raise RuntimeError("a bug")
        return int((FOLDER / "free-memory").read_text())

    HostRunner.submit, Rendezvous.group, Listener.restore = submit, group, restore
    machine.free_memory = free_memory

if "router" in sys.orig_argv:
    from shardline_router.replicas.discovery import Discovery

    original_look = Discovery.look

    async def look(self):
        wait_while("stuck-router")  # on the event loop
        if (FOLDER / "router-bug").exists():
            (FOLDER / "router-bug").unlink()
            raise RuntimeError("a bug")
        await original_look(self)

    Discovery.look = look
